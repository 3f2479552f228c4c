"""The check of a model's arguments against a tool's parameters."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from attrs import frozen

from fsm_agent.machine.reading import BadArguments, excerpt, read_json
from fsm_agent.toolkit.context import Context
from fsm_agent.toolkit.hints import as_plain

Arguments = dict[str, Any]
Faults = list[tuple[Any, str]]
"""What is wrong, each with the name of the argument that it concerns."""
Validate = Callable[[Arguments], tuple[Arguments, Faults]]

MAX_FAULTS = 8


class Checked(NamedTuple):
    """Arguments that passed the check."""

    values: Arguments
    """For the function, in its declared types."""
    meant: Arguments
    """As JSON with the defaults filled in, equal for two calls that mean the same."""
    made: Arguments
    """As JSON, the values of default factories. They may differ from call to call."""

    @property
    def shown(self) -> Arguments:
        return self.meant | self.made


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

    def check(self, arguments: Arguments) -> Checked:
        """Raise `BadArguments` unless the arguments have exactly one valid reading."""
        values, faults = self.validate(arguments)
        if faults:
            # A list or an object encoded a second time. Only values that failed are touched, so strings stay strings.
            arguments = arguments | {name: _unwrapped(arguments[name]) for name, _ in faults if name in arguments}
            values, remaining = self.validate(arguments)
            if remaining:
                raise BadArguments("; ".join(excerpt(message, 400) for _, message in remaining[:MAX_FAULTS]))
        meant = {name: as_plain(values.get(name, raw), raw) for name, raw in arguments.items()}
        meant |= {name: value for name, value in self.shown_defaults.items() if name not in meant}
        offered = self.schema.get("properties", ())
        made = {name: as_plain(value, None) for name, value in values.items() if name not in meant and name in offered}
        return Checked(values, meant, made)

    def as_approved(self, written: Arguments, approved: Arguments) -> Checked:
        """What was shown is only a picture of a value. Where the approval leaves it as it is, the value is used."""
        try:
            pictures = self.check(written).meant
        except BadArguments:
            pictures = {}
        changed = {name: value for name, value in approved.items() if (name, value) not in pictures.items()}
        return self.check({name: value for name, value in written.items() if name in approved} | changed)

    def filled(self, checked: Checked) -> Arguments:
        """The arguments as an approval predicate sees them."""
        return self.shown_defaults | self.defaults | checked.values

    def bind(self, function: Callable[..., Any], values: Arguments, context: Context) -> Callable[[], Any]:
        keywords = (values | {self.context: context}) if self.context else dict(values)
        leading = [keywords.pop(name, self.defaults.get(name)) for name in self.positional]
        return partial(function, *leading, **keywords)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            if isinstance(inner := read_json(value), dict | list):
                return inner
    return value
