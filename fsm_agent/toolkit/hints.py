"""From type hints to pydantic validators."""

import dataclasses
import inspect
import math
import re
import sys
import threading
import typing
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NotRequired

import attrs
import typing_extensions
from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, PydanticJsonSchemaWarning
from pydantic_core import PydanticSerializationError, to_jsonable_python
from pydantic_core.core_schema import no_info_after_validator_function

from fsm_agent.machine.messages import to_json
from fsm_agent.machine.reading import read_json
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
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return is_context(parts[0])
    return Context in (hint, origin) or (type(None) in parts and any(map(is_context, parts)))


def as_plain(value: Any, otherwise: Any) -> Any:
    """A value as JSON that is the same in every process, or `otherwise` if it has no such form."""
    if type(value) in (str, int, bool, type(None)):
        return value
    try:
        plain = read_json(to_json(to_jsonable_python(value, by_alias=True, fallback=_attrs_fields)))
    except (ValueError, TypeError):
        return otherwise
    return sorted(plain, key=to_json) if isinstance(value, set | frozenset) else plain


def _attrs_fields(value: Any) -> dict[str | None, Any]:
    return {field.alias: getattr(value, field.name) for field in attrs.fields(type(value)) if field.init}


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, at a price in tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def encode_default(self, dft: Any) -> Any:
        """Infinity is no JSON. The base class leaves out a default that raises this."""
        encoded = super().encode_default(dft)
        if isinstance(encoded, float) and not math.isfinite(encoded):
            raise PydanticSerializationError(repr(dft))
        return encoded


def adapt(kind: Any, hints: Iterable[Any]) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    """The validator and the JSON Schema of a type that is built from `hints`."""
    classes = _classes_in(hints, set())
    with _hooks_lock, _taught(classes), warnings.catch_warnings():
        warnings.simplefilter("ignore", PydanticJsonSchemaWarning)
        adapter = TypeAdapter(kind)
        adapter.rebuild(_types_namespace={cls.__name__: cls for cls in classes})
        schema = adapter.json_schema(schema_generator=_Untitled)
    schema.pop("title", None)
    return adapter, schema


def fault_at(path: tuple[Any, ...], message: str) -> tuple[Any, str]:
    """A fault, with the top-level name that it concerns."""
    return (path[0], f"{'.'.join(map(str, path))}: {message}") if path else (None, message)


def faults_in(error: ValidationError) -> list[tuple[Any, str]]:
    return [fault_at(fault["loc"], fault["msg"]) for fault in error.errors(include_url=False)]


@contextmanager
def _taught(classes: set[type]) -> Iterator[None]:
    """Lend a hook to each class that pydantic cannot read, for as long as the validator is being built."""
    hooks = {cls: _attrs_hook(cls) for cls in classes if attrs.has(cls) and not hasattr(cls, _HOOK)}
    if sys.version_info < (3, 12):
        hooks |= {cls: _typed_dict_hook(cls) for cls in classes if typing.is_typeddict(cls)}
    for cls, hook in hooks.items():
        setattr(cls, _HOOK, staticmethod(hook))
    try:
        yield
    finally:
        for cls in hooks:
            delattr(cls, _HOOK)


def _classes_in(hints: Iterable[Any], seen: set[type]) -> set[type]:
    for hint in hints:
        _classes_in(typing.get_args(hint), seen)
        cls = typing.get_origin(hint) or hint
        if isinstance(cls, type) and cls not in seen:
            seen.add(cls)
            is_record = attrs.has(cls) or dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
            if is_record or typing_extensions.is_typeddict(cls):
                _classes_in(_field_hints(cls).values(), seen)
    return seen


def _field_hints(cls: type) -> dict[str, Any]:
    local = _callers_names(vars(sys.modules[cls.__module__])) | {cls.__name__: cls}
    return typing.get_type_hints(cls, localns=local, include_extras=True)


def _typed_dict_hook(cls: Any) -> Any:
    fields = {
        name: hint if name in cls.__required_keys__ or typing.get_origin(hint) is typing.Required else NotRequired[hint]
        for name, hint in _field_hints(cls).items()
    }
    twin = typing_extensions.TypedDict(cls.__name__, fields)  # type: ignore[misc]
    return lambda source, handler: handler.generate_schema(twin)


def _attrs_hook(cls: Any) -> Any:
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
    converted = {field.alias for field in attrs.fields(cls) if field.converter}

    def build(checked: Any) -> Any:
        values = {name: value for name, value in vars(checked).items() if value is not unset}
        try:
            return cls(**values)
        except TypeError:  # A converter such as date.fromisoformat takes the text, not the declared type.
            return cls(**values | {name: as_plain(values[name], None) for name in converted & values.keys()})

    return lambda source, handler: no_info_after_validator_function(build, handler.generate_schema(twin))
