"""Typed answers."""

from typing import Any

from pydantic import PydanticUserError, ValidationError

from fsm_agent.errors import UsageError
from fsm_agent.machine.messages import to_json
from fsm_agent.machine.reading import read_typed
from fsm_agent.toolkit import hints


class Output:
    """Reads an answer as an instance of the user's type."""

    def __init__(self, kind: Any) -> None:
        if isinstance(kind, dict | str):
            raise UsageError(f"output= takes a class, not {kind!r:.80}.")
        try:
            self._adapter, self.schema = hints.adapt(kind, [kind])
        except (PydanticUserError, NameError, TypeError) as error:
            raise UsageError(f"output= takes a dataclass, an attrs or a pydantic class, not {kind!r}.") from error

    def read(self, answer: str) -> Any:
        """Raise `ValueError` with a reason that the model can act on."""
        try:
            value = read_typed(answer)
        except ValueError as error:
            raise ValueError(f"it is not one valid JSON value ({error})") from None
        try:
            return self._adapter.validate_json(to_json(value))
        except ValidationError as error:
            raise ValueError("; ".join(message for _, message in hints.faults_in(error))) from None
        except Exception as error:  # The class's own validators may raise anything.
            raise ValueError(str(error)) from None
