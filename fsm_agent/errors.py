"""Every error that the package raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class AgentError(Exception):
    """The base of all errors here."""


class UsageError(AgentError, ValueError):
    """An argument or a setting is wrong, or the run is in no state for the request."""


class InvalidMachine(UsageError):
    """The table could hang, loop for ever or skip a safeguard."""


class NotFound(AgentError, LookupError):
    """The store has no such run or pending item."""


class MissingExtra(AgentError, ImportError):
    """A feature needs a package that is not installed."""


class StoreError(AgentError):
    """The store could not be opened, read or written."""


class RunBusy(AgentError):
    """Another owner is driving the run."""


class AlreadyDecided(AgentError):
    """The pending item has had its one decision."""


class AgentChanged(AgentError):
    """The run needs a tool or a state that today's agent lacks. The run is left as it was."""


class NoOutput(AgentError):
    """The run has no valid answer."""


class Diverged(AgentError, AssertionError):
    """Today's agent would not do what the stored run did."""

    def __init__(self, message: str, seq: int = 0) -> None:
        super().__init__(message)
        self.seq = seq


class RunHalted(AgentError):
    """A fault paused the run. It is stored, and `resume(error.run_id)` goes on."""

    def __init__(self, cause: str, run_id: str = "") -> None:
        super().__init__(cause, run_id)
        self.cause, self.run_id = cause, run_id

    def __str__(self) -> str:
        return f"{self.cause} (Run {self.run_id!r} is paused and can be resumed.)" if self.run_id else self.cause


class ModelError(RunHalted):
    """The model could not be reached or refused the request."""


class StateError(RunHalted):
    """The function of a user's state raised."""


class ToolError(AgentError):
    """Raised in a tool, it gives the model this message as the call's failure, with no class name before it."""


class OutcomeUnknown(ToolError):
    """Raised in a tool that cannot tell whether its side effect happened. The same call will not run again unasked."""


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import into the command that fixes it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{feature} needs the package {error.name!r}. Install the extra: pip install 'fsm-agent[{extra}]' "
            f"(in a checkout: pip install '.[{extra}]')"
        ) from error
