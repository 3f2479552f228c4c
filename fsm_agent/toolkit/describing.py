"""From a function's signature and docstring, or a given JSON Schema, to a tool's description and parameters."""

import copy
import inspect
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, NotRequired, get_args, get_origin

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, with_config
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from fsm_agent.errors import UsageError
from fsm_agent.machine.messages import to_json
from fsm_agent.toolkit import hints
from fsm_agent.toolkit.parameters import Arguments, Faults, Parameters, Validate

_SECTION = re.compile(r"^[A-Z][\w ]*:\n +\S", re.MULTILINE)
_PROSE = re.compile(r"\n\n(\S.*(?<!:)(?:\n\S.*)*)(?=\n\n|\Z)")


def describe(function: Callable[..., Any], name: str, schema: dict[str, Any] | None) -> tuple[str, Parameters]:
    """A function's description and parameters. A `schema` replaces what the type hints say."""
    target, text, fixed = _underlying(function)
    doc = docstring_parser.parse(text)
    try:
        found = [each for each in inspect.signature(function).parameters.values() if each.name not in fixed]
    except ValueError as error:
        raise UsageError(f"The signature of {name} cannot be read. Wrap it in a function of your own.") from error
    in_class = re.search(r"(?<!<locals>)\.\w+$", getattr(function, "__qualname__", ""))
    unbound = bool(in_class and found and found[0].name in ("self", "cls"))
    named = [each for each in found[unbound:] if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    types = {each.name: _hint(each, target, name, needed=schema is None) for each in named}
    unhinted = schema is None and named and (named[0].name, named[0].annotation) == ("ctx", inspect.Parameter.empty)
    context = "ctx" if unhinted else next((key for key, hint in types.items() if hints.is_context(hint)), None)
    visible = [each for each in named if each.name != context]
    if schema is None:
        kinds = {each.kind for each in found}
        open_ended = inspect.Parameter.VAR_KEYWORD in kinds
        if inspect.Parameter.VAR_POSITIONAL in kinds and not open_ended:
            raise UsageError(f"A model cannot fill the *args of {name}. Take a list instead.")
        notes = {key.strip(): each.description for each in doc.params for key in each.arg_name.split(",")}
        schema, validate = _from_hints(name, visible, types, notes, open_ended)
    else:
        schema, validate = _from_schema(name, schema)
    defaults = {each.name: each.default for each in visible if _has_plain_default(each)}
    properties = schema.get("properties", {})
    shown = {key: part["default"] for key, part in properties.items() if isinstance(part, dict) and "default" in part}
    shown |= {key: hints.as_plain(value, shown.get(key)) for key, value in defaults.items() if key in shown}
    positional = tuple(each.name for each in named if each.kind is each.POSITIONAL_ONLY)
    parameters = Parameters(schema, _sealed(validate, {*fixed, context}), defaults, shown, positional, context, unbound)
    return _description((doc.description or "").strip(), text), parameters


def _description(opening: str, docstring: str) -> str:
    """The parser drops paragraphs that follow a section such as `Args:`."""
    section = _SECTION.search(docstring)
    closing = _PROSE.findall(docstring, section.start()) if section else []
    return "\n\n".join([opening, *(paragraph for paragraph in closing if paragraph not in opening)]).strip()


def _underlying(function: Any) -> tuple[Any, str, set[str]]:
    """What holds the hints, the docstring, and the keywords that `partial` fixed, which may be secrets."""
    fixed: set[str] = set()
    while isinstance(function, partial):
        fixed |= function.keywords.keys()
        function = function.func
    function = inspect.unwrap(function)
    if inspect.isroutine(function) or isinstance(function, type):
        return function, inspect.getdoc(function) or "", fixed
    return function.__call__, inspect.cleandoc(function.__call__.__doc__ or type(function).__doc__ or ""), fixed


def _has_plain_default(parameter: inspect.Parameter) -> bool:
    return parameter.default is not parameter.empty and not isinstance(parameter.default, FieldInfo)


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

    def validate(arguments: Arguments) -> tuple[Arguments, Faults]:
        try:
            lazy = adapter.validate_json(to_json(arguments))
            values = {name: list(value) if isinstance(value, Iterator) else value for name, value in lazy.items()}
        except ValidationError as error:
            return {}, hints.faults_in(error)
        wrong = [name for name, raw in arguments.items() if _truth_as_number(raw, values.get(name))]
        return values, [(name, f"{name}: Input should be a number, not true or false") for name in wrong]

    return schema, validate


def _truth_as_number(raw: Any, value: Any) -> bool:
    if type(raw) is list and isinstance(value, list | tuple):
        return any(map(_truth_as_number, raw, value))
    if type(raw) is dict:
        parts = value if isinstance(value, dict) else {name: getattr(value, name, None) for name in raw}
        return any(_truth_as_number(each, parts.get(name)) for name, each in raw.items())
    return type(raw) is bool and type(value) in (int, float)


def _field(parameter: inspect.Parameter, hint: Any, note: str | None) -> Any:
    remarks = [each for each in get_args(hint)[1:] if isinstance(each, str)] if get_origin(hint) is Annotated else []
    if description := note or " ".join(remarks):
        hint = Annotated[hint, Field(description=description)]
    if parameter.default is parameter.empty:
        return hint
    if isinstance(field := parameter.default, FieldInfo):
        return Annotated[hint, field] if field.is_required() else NotRequired[Annotated[hint, field]]
    # Only the schema hears of a plain default. Python fills it in, where pydantic would hand over a copy.
    if (default := hints.as_plain(parameter.default, parameter.empty)) is not parameter.empty:
        hint = Annotated[hint, Field(json_schema_extra={"default": default})]
    return NotRequired[hint]


def _from_schema(tool: str, schema: Any) -> tuple[dict[str, Any], Validate]:
    import jsonschema

    from fsm_agent.toolkit import schemas

    if not (isinstance(schema, dict) and schema.get("type") == "object"):
        raise UsageError(
            f'parameters of {tool} must be a JSON Schema of type "object". For a bare map of properties, write '
            '{"type": "object", "properties": {...}, "required": [...]}.'
        )
    try:
        schema = json.loads(json.dumps(schema, allow_nan=False))
        validator = schemas.validator(schema)
        validator.check_schema(schema)
    except (TypeError, ValueError, jsonschema.SchemaError) as error:
        cause = getattr(error, "message", error)
        raise UsageError(f"parameters of {tool} is no valid JSON Schema: {cause}") from error

    def validate(arguments: Arguments) -> tuple[Arguments, Faults]:
        faults = [hints.fault_at(tuple(fault.path), fault.message) for fault in validator.iter_errors(arguments)]
        return copy.deepcopy(arguments), faults

    return schema, validate
