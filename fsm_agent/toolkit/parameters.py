"""A tool's parameters: their schema, and the check of a model's arguments against it."""

import copy
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NotRequired

import docstring_parser
from attrs import evolve, frozen
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, with_config
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from fsm_agent.errors import UsageError
from fsm_agent.machine.messages import to_json
from fsm_agent.machine.reading import BadArguments, excerpt, read_json
from fsm_agent.toolkit import hints
from fsm_agent.toolkit.context import Context

Arguments = dict[str, Any]
Faults = list[tuple[Any, str]]
"""What is wrong, each with the name of the argument that it concerns."""
Validate = Callable[[Arguments], tuple[Arguments, Faults]]

MAX_FAULTS = 8
_PLAIN = (str, int, float, bool)


@frozen
class Checked:
    """Arguments that passed the check."""

    values: Arguments
    """For the function, in its declared types."""
    shown: Arguments
    """For people and the journal: JSON, with the defaults filled in."""


@frozen
class Parameters:
    schema: dict[str, Any]
    validate: Validate
    defaults: Arguments
    shown_defaults: Arguments
    positional: tuple[str, ...]
    context: str | None
    """The parameter that takes the `Context`."""
    unbound: bool
    """The function is a method that has no instance yet."""

    def bound(self) -> "Parameters":
        return evolve(self, unbound=False)

    def check(self, arguments: Arguments) -> Checked:
        """Raise `BadArguments` unless the arguments have exactly one valid reading."""
        values, faults = self.validate(arguments)
        if faults:
            # A list or an object encoded a second time. Only values that failed are touched, so strings stay strings.
            arguments = arguments | {name: _unwrapped(arguments[name]) for name, _ in faults if name in arguments}
            values, remaining = self.validate(arguments)
            if remaining:
                raise BadArguments("; ".join(excerpt(message, 400) for _, message in remaining[:MAX_FAULTS]))
        shown = {name: _as_read(raw, values.get(name)) for name, raw in arguments.items()}
        if missing := {name: value for name, value in self.shown_defaults.items() if name not in shown}:
            # An approved call runs with what was shown, so leave out a default such as `x: int = None`.
            refused = {name for name, _ in self.validate(shown | missing)[1]}
            if None not in refused:
                shown |= {name: value for name, value in missing.items() if name not in refused}
        return Checked(values, shown)

    def filled(self, checked: Checked) -> Arguments:
        """The arguments as an approval predicate sees them."""
        return self.shown_defaults | self.defaults | checked.values

    def bind(self, function: Callable[..., Any], values: Arguments, context: Context) -> Callable[[], Any]:
        keywords = (values | {self.context: context}) if self.context else dict(values)
        leading = [keywords.pop(name, self.defaults.get(name)) for name in self.positional]
        return partial(function, *leading, **keywords)


def _as_read(raw: Any, value: Any) -> Any:
    """Show "500" as the number that it was read as."""
    return value if type(raw) is str and type(value) in (int, float, bool) else raw


def _unwrapped(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            if isinstance(inner := read_json(value), dict | list):
                return inner
    return value


def describe(function: Callable[..., Any], name: str, schema: dict[str, Any] | None) -> tuple[str, Parameters]:
    """A function's description and parameters. A `schema` replaces what the type hints say."""
    target, fixed = _underlying(function)
    doc = docstring_parser.parse(
        inspect.getdoc(target) or (inspect.getdoc(function) if _is_object(function) else "") or ""
    )
    try:
        found = [each for each in inspect.signature(function).parameters.values() if each.name not in fixed]
    except ValueError as error:
        raise UsageError(f"The signature of {name} cannot be read. Wrap it in a function of your own.") from error
    unbound = inspect.isfunction(function) and [each.name for each in found[:1]] == ["self"]
    named = [each for each in found[unbound:] if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    types = {each.name: _hint(each, target, name, needed=schema is None) for each in named}
    context = next((key for key, hint in types.items() if hints.is_context(hint)), None)
    visible = [each for each in named if each.name != context]
    if schema is None:
        open_ended = any(each.kind is each.VAR_KEYWORD for each in found)
        notes = {each.arg_name: each.description for each in doc.params}
        schema, validate = _from_hints(name, visible, types, notes, open_ended)
    else:
        schema, validate = _from_schema(name, schema)
    defaults = {each.name: each.default for each in visible if not _lacks_plain_default(each)}
    properties = schema.get("properties", {})
    shown = {key: part["default"] for key, part in properties.items() if isinstance(part, dict) and "default" in part}
    shown |= {key: value for key, value in defaults.items() if key in properties and type(value) in _PLAIN}
    positional = tuple(each.name for each in named if each.kind is each.POSITIONAL_ONLY)
    parameters = Parameters(schema, _sealed(validate, {*fixed, context}), defaults, shown, positional, context, unbound)
    return (doc.description or "").strip(), parameters


def _is_object(function: Any) -> bool:
    return not (inspect.isroutine(function) or isinstance(function, type | partial))


def _underlying(function: Any) -> tuple[Any, set[str]]:
    """What holds the docstring and the hints, and the keywords that `partial` fixed, which may be secrets."""
    fixed: set[str] = set()
    while isinstance(function, partial):
        fixed |= function.keywords.keys()
        function = function.func
    function = inspect.unwrap(function)
    return (function.__call__ if _is_object(function) else function), fixed


def _lacks_plain_default(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty or isinstance(parameter.default, FieldInfo)


def _hint(parameter: inspect.Parameter, target: Any, tool: str, needed: bool) -> Any:
    try:
        return hints.resolve(parameter.annotation, target)
    except (NameError, AttributeError, TypeError) as error:
        if needed:
            raise UsageError(f"The type hint of {parameter.name} in {tool} cannot be resolved: {error}.") from error
        return Any


def _sealed(validate: Validate, hidden: set[str | None]) -> Validate:
    """An open-ended tool must not let the model fill a parameter that it was never offered."""

    def sealed(arguments: Arguments) -> tuple[Arguments, Faults]:
        if taken := [name for name in arguments if name in hidden]:
            return {}, [(name, f"{name}: there is no such parameter") for name in taken]
        return validate(arguments)

    return sealed


def _from_hints(
    tool: str, visible: list[inspect.Parameter], types: dict[str, Any], notes: dict[str, Any], open_ended: bool
) -> tuple[dict[str, Any], Validate]:
    fields = {each.name: _field(each, types[each.name], notes.get(each.name)) for each in visible}
    config = ConfigDict(extra="allow" if open_ended else "forbid", allow_inf_nan=False)
    try:
        kind = with_config(config)(TypedDict("Arguments", fields))  # type: ignore[operator]
        adapter, schema = hints.adapt(kind, (types[name] for name in fields))
    except (PydanticUserError, NameError) as error:
        cause = str(error).splitlines()[0].partition(". ")[0]
        raise UsageError(
            f"The type hints of {tool} give no JSON Schema: {cause}. Use plain types, enums, "
            "dataclasses, attrs or pydantic classes, pass objects through Context, or give parameters=."
        ) from error

    # Python fills in plain defaults itself: pydantic would hand over copies.
    left_to_python = {each.name for each in visible if not _lacks_plain_default(each)}

    def validate(arguments: Arguments) -> tuple[Arguments, Faults]:
        try:
            values = adapter.validate_json(to_json(arguments))
        except ValidationError as error:
            return {}, hints.faults_in(error)
        for name in left_to_python - arguments.keys():
            values.pop(name, None)
        truths = [
            name for name, raw in arguments.items() if type(raw) is bool and type(values.get(name)) in (int, float)
        ]
        return values, [(name, f"{name}: Input should be a number, not true or false") for name in truths]

    return schema, validate


def _field(parameter: inspect.Parameter, hint: Any, note: str | None) -> Any:
    if note:
        hint = Annotated[hint, Field(description=note)]
    if parameter.default is parameter.empty:
        return hint
    field = parameter.default if isinstance(parameter.default, FieldInfo) else Field(default=parameter.default)
    return Annotated[hint, field] if field.is_required() else NotRequired[Annotated[hint, field]]


def _from_schema(tool: str, schema: Any) -> tuple[dict[str, Any], Validate]:
    import jsonschema
    import referencing

    if not (isinstance(schema, dict) and schema.get("type") == "object"):
        raise UsageError(
            f'parameters of {tool} must be a JSON Schema of type "object". For a bare map of properties, write '
            '{"type": "object", "properties": {...}, "required": [...]}.'
        )
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        schema = json.loads(to_json(schema))
        kind.check_schema(schema)
    except (TypeError, jsonschema.SchemaError) as error:
        raise UsageError(f"parameters of {tool} is no valid JSON Schema: {getattr(error, 'message', error)}") from error
    validator = kind(schema, registry=referencing.Registry())  # An empty registry: a $ref is never fetched.

    def validate(arguments: Arguments) -> tuple[Arguments, Faults]:
        return copy.deepcopy(arguments), [
            (fault.path[0], f"{'.'.join(map(str, fault.path))}: {fault.message}")
            if fault.path
            else (None, fault.message)
            for fault in validator.iter_errors(arguments)
        ]

    return schema, validate
