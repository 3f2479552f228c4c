"""The one thread on which local models load and write. A CPU does one reply faster than two at once."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from attrs import frozen

from fsm_agent.errors import AgentError, needs_extra
from fsm_agent.machine.messages import Usage
from fsm_agent.models.base import ModelFailure

if TYPE_CHECKING:
    from fsm_agent.models.local_engine import Engine

FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]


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


class Abandoned(Exception):
    """Nobody waits for the reply any more."""


class _Worker:
    """A daemon thread, so that a download never holds up the exit. Only torch, which would abort, is waited for."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Job, Future[Written]]] = SimpleQueue()
        self._current: Job | None = None
        self._in_torch = threading.Lock()
        self._exiting = False
        threading.Thread(target=self._serve, name="fsm-agent-local", daemon=True).start()

    def submit(self, job: Job) -> Future[Written]:
        future: Future[Written] = Future()
        self._jobs.put((job, future))
        return future

    def stop(self) -> None:
        self._exiting = True
        if self._current:
            self._current.abandoned.set()
        self._in_torch.acquire()

    def _serve(self) -> None:
        while True:
            job, future = self._jobs.get()
            self._current = job
            if self._exiting or not future.set_running_or_notify_cancel():
                continue
            with self._in_torch:  # Until the error is gone too: its traceback holds tensors, and torch frees those.
                self._answer(job, future)

    def _answer(self, job: Job, future: Future[Written]) -> None:
        try:
            future.set_result(self._engine(job.repo).write(job))
        except Abandoned:
            pass
        except (ModelFailure, AgentError) as error:
            future.set_exception(error)
        except Exception as error:
            reason = " ".join(str(error).split()) or type(error).__name__
            future.set_exception(ModelFailure(f"The local model {job.repo} failed: {reason}"))

    def _engine(self, repo: str) -> "Engine":
        if repo not in _engines:
            with needs_extra("local", "A local model"):
                from fsm_agent.models.local_engine import Engine
            try:
                _engines[repo] = Engine(repo)
            except OSError:
                if os.path.isdir(repo):
                    raise
                self._in_torch.release()
                try:
                    _download(repo)
                finally:
                    self._in_torch.acquire()
                _engines[repo] = Engine(repo)
        return _engines[repo]


def _download(repo: str) -> None:
    from huggingface_hub import snapshot_download  # type: ignore[import-not-found, unused-ignore]

    print(f"Downloading {repo}. Later runs use the copy on disk.", file=sys.stderr, flush=True)
    snapshot_download(repo, allow_patterns=FILES, ignore_patterns=["*/*"])


_engines: dict[str, "Engine"] = {}
_workers: dict[int, _Worker] = {}
"""By process id, as a forked child has none of its parent's threads."""
_starting = threading.Lock()


def submit(job: Job) -> Future[Written]:
    with _starting:
        if os.getpid() not in _workers:
            _workers[os.getpid()] = _Worker()
    return _workers[os.getpid()].submit(job)


@atexit.register
def _stop() -> None:
    if worker := _workers.get(os.getpid()):
        worker.stop()
