"""From type hints to pydantic validators."""

import dataclasses
import inspect
import re
import sys
import threading
import typing
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import attrs
from pydantic import GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, PydanticJsonSchemaWarning
from pydantic_core import core_schema

from fsm_agent.toolkit.context import Context

_HOOK = "__get_pydantic_core_schema__"
_hooks_lock = threading.RLock()


def resolve(annotation: Any, function: Any) -> Any:
    """Evaluate one parameter's annotation, postponed or not, among the names that its author could see."""
    if annotation is inspect.Parameter.empty:
        return Any
    if isinstance(annotation, str) and (head := re.match(r"((?:\w+\.)*Context)\[", annotation)):
        annotation = head[1]  # The type of the deps may be imported for type checkers alone.
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    function = inspect.unwrap(function)
    names = getattr(function, "__globals__", None) or vars(sys.modules[function.__module__])
    return typing.get_type_hints(holder, names, _callers_names(names), include_extras=True)["hint"]


def _callers_names(module_names: dict[str, Any]) -> dict[str, Any]:
    """Classes defined inside a function are found only in the frames of the tool's own module."""
    names: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals is module_names and frame.f_locals is not module_names:
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return {name: value for name, value in names.items() if name not in module_names or isinstance(value, type)}


def is_context(hint: Any) -> bool:
    if hint is Context or typing.get_origin(hint) is Context:
        return True
    return type(None) in typing.get_args(hint) and any(map(is_context, typing.get_args(hint)))


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, at a price in tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def adapt(kind: Any, hints: Iterable[Any]) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    """The validator and the JSON Schema of a type that is built from `hints`."""
    classes = _classes_in(hints, set())
    with _hooks_lock, _attrs_taught(classes), warnings.catch_warnings():
        warnings.simplefilter("ignore", PydanticJsonSchemaWarning)
        adapter = TypeAdapter(kind)
        adapter.rebuild(_types_namespace={cls.__name__: cls for cls in classes})
        schema = adapter.json_schema(schema_generator=_Untitled)
    schema.pop("title", None)
    return adapter, schema


def faults_in(error: ValidationError) -> list[tuple[Any, str]]:
    """Each fault with the top-level name that it concerns."""
    return [
        (path[0] if (path := fault["loc"]) else None, f"{'.'.join(map(str, path)) or 'value'}: {fault['msg']}")
        for fault in error.errors(include_url=False)
    ]


@contextmanager
def _attrs_taught(classes: set[type]) -> Iterator[None]:
    """pydantic knows no attrs classes. Lend each one its hook for as long as the validator is being built."""
    hooks = {cls: _hook_for(cls) for cls in classes if attrs.has(cls) and not hasattr(cls, _HOOK)}
    for cls, hook in hooks.items():
        setattr(cls, _HOOK, hook)
    try:
        yield
    finally:
        for cls in hooks:
            delattr(cls, _HOOK)


def _classes_in(hints: Iterable[Any], seen: set[type]) -> set[type]:
    for hint in hints:
        _classes_in(typing.get_args(hint), seen)
        if isinstance(hint, type) and hint not in seen:
            seen.add(hint)
            if attrs.has(hint) or dataclasses.is_dataclass(hint) or typing.is_typeddict(hint):
                _classes_in(_field_hints(hint).values(), seen)
    return seen


def _field_hints(cls: type) -> dict[str, Any]:
    local = _callers_names(vars(sys.modules[cls.__module__])) | {cls.__name__: cls}
    return typing.get_type_hints(cls, localns=local, include_extras=True)


def _hook_for(cls: Any) -> Any:
    """Validate as a dataclass with the same fields, then build the real class, so that its own validators run."""
    hints, unset = _field_hints(cls), object()
    fields = []
    for field in attrs.fields(cls):
        if field.init:
            made = isinstance(field.default, attrs.Factory) or field.default.__hash__ is None  # type: ignore[arg-type]
            default = dataclasses.MISSING if field.default is attrs.NOTHING else unset if made else field.default
            fields.append((field.alias, hints.get(field.name, field.type or Any), dataclasses.field(default=default)))
    twin = dataclasses.make_dataclass(cls.__name__, fields, kw_only=True)
    twin.__doc__ = cls.__doc__ or ""

    def build(checked: Any) -> Any:
        return cls(**{name: value for name, value in vars(checked).items() if value is not unset})

    def hook(source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(build, handler.generate_schema(twin))

    return staticmethod(hook)
