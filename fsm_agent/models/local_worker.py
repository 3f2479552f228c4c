"""The one thread on which local models load and write. A CPU does one reply faster than two at once."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any

from attrs import frozen

from fsm_agent.errors import AgentError, needs_extra
from fsm_agent.machine.messages import Usage
from fsm_agent.models.base import ModelFailure

if TYPE_CHECKING:
    from fsm_agent.models.local_engine import Engine


@frozen
class Job:
    """One reply to write. `messages` and `tools` are in the form that chat templates take."""

    repo: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    settings: Mapping[str, Any]
    stop: tuple[str, ...]
    on_text: Callable[[str], object] | None
    abandoned: threading.Event


@frozen
class Written:
    text: str
    usage: Usage
    cut: bool


def submit(job: Job) -> Future[Written]:
    return _executor.submit(_run, job)


def _run(job: Job) -> Written:
    try:
        return _engine(job.repo).write(job)
    except (ModelFailure, AgentError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ModelFailure(f"The local model {job.repo} failed: {reason}") from error


@cache
def _engine(repo: str) -> "Engine":
    with needs_extra("local", "A local model"):
        from fsm_agent.models.local_engine import Engine
    return Engine(repo)


def _new_executor() -> None:
    global _executor
    _executor = ThreadPoolExecutor(1, "fsm-agent-local")


_executor: ThreadPoolExecutor
_new_executor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_executor)
