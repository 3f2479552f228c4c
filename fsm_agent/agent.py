"""The public face: wires a model, tools, a table and a store into an agent."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

from attrs import evolve

from fsm_agent import models
from fsm_agent.errors import UsageError
from fsm_agent.machine import checks
from fsm_agent.machine.messages import valid_text
from fsm_agent.machine.setup import Limits
from fsm_agent.machine.table import Machine
from fsm_agent.machine.tasks import Task, user_message
from fsm_agent.runner import background, bridge, entry
from fsm_agent.runner.feed import Feed
from fsm_agent.runner.kit import Compaction, Kit
from fsm_agent.runner.prompts import Prompts
from fsm_agent.runner.session import Caller
from fsm_agent.runner.streams import AsyncStream, Stream
from fsm_agent.store.records import checked_id
from fsm_agent.store.run import Run, T
from fsm_agent.store.store import Location, Store, is_url, locate
from fsm_agent.toolkit.tool import Approval, Tool, ToolSource, tool
from fsm_agent.toolkit.toolbox import Toolbox

if TYPE_CHECKING:
    from fsm_agent.drawing import Diagram
    from fsm_agent.models.base import Model

AnyTool = Callable[..., Any] | ToolSource
_Added = TypeVar("_Added", bound=AnyTool)
_Entry = Callable[[Caller], Awaitable[Run[Any]]]


class Agent(Generic[T]):
    """A ReAct loop whose every transition is stored. One agent can drive many runs at once, from any thread."""

    def __init__(
        self,
        model: "str | Model | Sequence[str | Model]",
        *,
        instructions: str | None = None,
        tools: Iterable[AnyTool] = (),
        output: type[T] | None = None,
        store: Store | Location | None = None,
        limits: Limits | None = None,
        machine: Machine | None = None,
        prompts: Prompts | None = None,
        compaction: Compaction = "trim",
        name: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        protocol: str = "native",
        settings: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        client: Any = None,
        verbose: bool = False,
        trace_content: bool = False,
    ) -> None:
        """Nothing is opened or connected until it is used. docs/reference.md describes each argument."""
        limits, machine, prompts = limits or Limits(), machine or Machine.react(), prompts or Prompts()
        for label, value, kind in (
            ("instructions", instructions or "", str),
            ("name", name or "", str),
            ("limits", limits, Limits),
            ("machine", machine, Machine),
            ("prompts", prompts, Prompts),
        ):
            if not isinstance(value, kind):
                raise UsageError(f"{label} must be a {kind.__name__}, not {value!r:.80}.")
        if compaction not in get_args(Compaction):
            raise UsageError(f'compaction is "trim" or "summarize", not {compaction!r}.')
        if callable(tools) or isinstance(tools, str | ToolSource):
            raise UsageError("tools must be a list: tools=[...].")
        checks.check(machine)
        connection: dict[str, Any] = {"base_url": base_url, "api_key": api_key, "headers": headers, "client": client}
        self._kit = Kit(
            given_name=name and valid_text(name),
            models=models.resolve(
                model, protocol=protocol, settings=settings, text_prompt=prompts.text_protocol, **connection
            ),
            instructions=valid_text(instructions or ""),
            toolbox=Toolbox(()),
            sources=(),
            output=_typed(output),
            machine=machine,
            limits=limits,
            prompts=prompts,
            compaction=compaction,
            trace_content=trace_content,
        )
        self._add(list(tools or ()))
        self._opening = threading.Lock()
        self._store = store if isinstance(store, Store) else locate(store)
        self._recipe: str | None = None
        self.verbose = verbose

    @property
    def name(self) -> str:
        """Stored with each run. `resume_all` and workers take only the runs of an agent with this name."""
        return self._kit.name

    @property
    def store(self) -> Store:
        with self._opening:
            if not isinstance(self._store, Store):
                self._store = Store(self._store)
            return self._store

    @store.setter
    def store(self, store: Store | Location | None) -> None:
        self._store = store if isinstance(store, Store) else locate(store)

    def add_tool(self, new: _Added) -> _Added:
        """Offer one more tool to the runs that start or resume from now on. It works as a decorator too."""
        self._add([new])
        return new

    def _add(self, new: list[AnyTool]) -> None:
        if any(isinstance(each, Agent) for each in new):
            raise UsageError("To use an agent as a tool, pass agent.as_tool(name, description).")
        new = [_unwrapped(each) for each in new]
        sources = [each for each in new if not callable(each) and isinstance(each, ToolSource)]
        tools = [each if isinstance(each, Tool) else tool(each) for each in new if each not in sources]  # type: ignore[arg-type]
        kit = self._kit
        self._kit = evolve(kit, toolbox=Toolbox([*kit.toolbox.tools, *tools]), sources=(*kit.sources, *sources))

    def as_tool(self, name: str, description: str, *, approval: Approval = False) -> Tool:
        """This agent as a tool of another. Each call is a run of its own, in the caller's store."""

        def delegate(task: str) -> str | None:
            """Hand a task over.

            Args:
                task: The whole task, with all that is needed to do it.
            """
            return self.run(task).answer

        return evolve(tool(delegate, name=name, description=description, approval=approval), agent=lambda: self._kit)

    # Driving a run

    async def arun(self, task: Task, *, run_id: str | None = None, deps: Any = None) -> Run[T]:
        """Work on a task until the run is done or paused. The same id and task again is the same run."""
        return await self._drive(self._starting(task, run_id)[1], deps)

    async def asend(self, run_id: str, message: Task, *, deps: Any = None, key: str | None = None) -> Run[T]:
        """The next turn of a finished or cancelled run. The same `key` again is the same turn."""
        return await self._drive(self._sending(run_id, message, key), deps)

    async def aresume(self, run_id: str, *, deps: Any = None) -> Run[T]:
        """Go on from the last stored step. A run with open decisions comes back still paused."""
        return await self._drive(self._resuming(run_id), deps)

    def run(self, task: Task, *, run_id: str | None = None, deps: Any = None) -> Run[T]:
        """The sync form of `arun`."""
        return bridge.call(self.arun(task, run_id=run_id, deps=deps))

    def send(self, run_id: str, message: Task, *, deps: Any = None, key: str | None = None) -> Run[T]:
        """The sync form of `asend`."""
        return bridge.call(self.asend(run_id, message, deps=deps, key=key))

    def resume(self, run_id: str, *, deps: Any = None) -> Run[T]:
        """The sync form of `aresume`."""
        return bridge.call(self.aresume(run_id, deps=deps))

    # Streaming: each step once it is stored, and the model's words as it writes them

    def stream(self, task: Task, *, run_id: str | None = None, deps: Any = None) -> Stream[T]:
        return Stream(*self._fed(*self._starting(task, run_id), deps))

    def stream_send(self, run_id: str, message: Task, *, deps: Any = None, key: str | None = None) -> Stream[T]:
        return Stream(*self._fed(run_id, self._sending(run_id, message, key), deps))

    def stream_resume(self, run_id: str, *, deps: Any = None) -> Stream[T]:
        return Stream(*self._fed(run_id, self._resuming(run_id), deps))

    def astream(self, task: Task, *, run_id: str | None = None, deps: Any = None) -> AsyncStream[T]:
        return AsyncStream(*self._fed(*self._starting(task, run_id), deps))

    def astream_send(self, run_id: str, message: Task, *, deps: Any = None, key: str | None = None) -> AsyncStream[T]:
        return AsyncStream(*self._fed(run_id, self._sending(run_id, message, key), deps))

    def astream_resume(self, run_id: str, *, deps: Any = None) -> AsyncStream[T]:
        return AsyncStream(*self._fed(run_id, self._resuming(run_id), deps))

    # In the background

    def submit(self, task: Task, *, run_id: str | None = None) -> str:
        """Store a run for a worker, or for `resume_all`, to drive. Returns its id at once."""
        return background.submit(self._kit, self.store, checked_id(run_id), user_message(task))

    def submit_send(self, run_id: str, message: Task, *, key: str | None = None) -> None:
        """Store the next message of a run, for a worker or `resume_all` to answer."""
        background.submit_send(self._kit, self.store, run_id, user_message(message, key))

    async def aresume_all(self, *, deps: Any = None, concurrency: int = 20) -> list[Run[T]]:
        """Resume each run of this agent that was submitted, whose process died, or whose decisions are all in."""
        store = await asyncio.to_thread(lambda: self.store)
        return await background.resume_all(
            store, self.name, lambda run_id: self.aresume(run_id, deps=deps), concurrency
        )

    def resume_all(self, *, deps: Any = None, concurrency: int = 20) -> list[Run[T]]:
        """The sync form of `aresume_all`."""
        return bridge.call(self.aresume_all(deps=deps, concurrency=concurrency))

    # Stored runs and pictures

    def fork(self, run_id: str, *, at: int, message: Task | None = None, new_id: str | None = None) -> Run[T]:
        """A new run with the steps up to `at`, and `message` as its next turn if given. `resume` drives it."""
        return self._reading_output(self.store.fork(run_id, at=at, message=message, new_id=new_id))

    def verify(self, run_id: str) -> None:
        """Raise `Diverged` if today's table and guards would take a stored run another way."""
        from fsm_agent.runner import verifying

        verifying.verify(self._kit, self.store.get(run_id).steps)

    def diagram(self) -> "Diagram":
        """The state machine, with this agent's limits on its guards."""
        from fsm_agent.drawing import machine_diagram

        return machine_diagram(self._kit.unconnected.setup)

    def architecture(self) -> "Diagram":
        """The models, tools, MCP servers, sub-agents and store."""
        from fsm_agent.drawing import architecture_diagram

        where = self._store.database.label if isinstance(self._store, Store) else self._store
        kind = "PostgreSQL" if is_url(where) else "SQLite in memory" if where == ":memory:" else "SQLite"
        return architecture_diagram(self._kit.architecture(kind))

    def __repr__(self) -> str:
        kit = self._kit
        return f"<Agent {self.name!r} on {kit.models[0].name} with {len(kit.toolbox.tools)} tools>"

    def _starting(self, task: Task, run_id: str | None) -> tuple[str, _Entry]:
        message, checked = user_message(task), checked_id(run_id)
        return checked, lambda caller: entry.start(caller, checked, message)

    def _sending(self, run_id: str, text: Task, key: str | None) -> _Entry:
        message = user_message(text, key)
        return lambda caller: entry.send(caller, run_id, message)

    def _resuming(self, run_id: str) -> _Entry:
        return lambda caller: entry.resume(caller, run_id)

    def _fed(self, run_id: str, enter: _Entry, deps: Any) -> tuple[str, Feed, Callable[[], Run[T]]]:
        feed = Feed(lambda feed: self._drive(enter, deps, feed))
        return run_id, feed, lambda: self._reading_output(self.store.get(run_id))

    async def _drive(self, enter: _Entry, deps: Any, feed: Feed | None = None) -> Run[T]:
        store = self._store if isinstance(self._store, Store) else await asyncio.to_thread(lambda: self.store)
        watcher = None
        if self.verbose:
            from fsm_agent.views.terminal import Printer

            watcher = Printer().on_commit
        return self._reading_output(await enter(Caller(self._kit, store, deps, feed, watcher, self._recipe)))

    def _reading_output(self, run: Run[Any]) -> Run[T]:
        run._read_output = self._kit.output.read if self._kit.output else None
        return run


def _unwrapped(new: Any) -> Any:
    """Since Python 3.13, `@classmethod` no longer lets the tool under it bind itself."""
    inner = getattr(new, "__func__", None)
    return inner.__get__(new.__self__) if isinstance(inner, Tool) else new


def _typed(output: Any) -> Any:
    if output in (None, str):
        return None
    from fsm_agent.toolkit.output import Output

    return Output(output)
