"""A model that runs in this process, through transformers."""

import asyncio
import copy
import threading
from collections.abc import Mapping
from typing import Any, Self

from fsm_agent.errors import UsageError
from fsm_agent.machine.facts import Reply
from fsm_agent.machine.messages import Message
from fsm_agent.machine.setup import wire_name
from fsm_agent.models import local_worker
from fsm_agent.models.base import Emit, ModelFailure, Request
from fsm_agent.models.chat import declare_functions
from fsm_agent.models.encoding import arguments_object, once_for
from fsm_agent.models.markup import Unmarker, unmark

DEFAULT_REPO = "ibm-granite/granite-4.0-350m"
DEFAULT_SETTINGS = {"max_new_tokens": 1_024, "do_sample": False}


class LocalModel:
    """A Hugging Face repository or a folder, loaded on first use. Needs the extra `local`.

    `settings` are arguments of transformers' `generate`. Decoding is greedy unless they give a `temperature`.
    """

    def __init__(self, repo: str = DEFAULT_REPO, *, settings: Mapping[str, Any] | None = None) -> None:
        if not (isinstance(repo, str) and repo.strip()):
            raise UsageError("The local model has no name. Write 'local', or 'local:REPO'.")
        if not isinstance(settings, Mapping | None):
            raise UsageError(f"settings must be a mapping, not {type(settings).__name__}.")
        self._repo = repo.strip()
        self._stop: tuple[str, ...] = ()
        given = dict(settings or {})
        if "max_tokens" in given:  # The name that the settings of a list of fallbacks would use.
            given["max_new_tokens"] = given.pop("max_tokens")
        if temperature := given.pop("temperature", None):
            given = {"do_sample": True, "temperature": temperature} | given
        self._settings = DEFAULT_SETTINGS | given

    @property
    def name(self) -> str:
        return f"local:{self._repo}"

    def __repr__(self) -> str:
        return f"LocalModel({self._repo!r})"

    def stopping_at(self, *stop: str) -> Self:
        """A copy that stops once it has written one of these strings."""
        model = copy.copy(self)
        model._stop = stop
        return model

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        messages = [*request.messages, *request.tail]
        if any(message.images for message in messages):
            raise ModelFailure(f"{self.name} reads text only, and the conversation has an image.")
        system = [{"role": "system", "content": request.system}] if request.system else []
        loop = asyncio.get_running_loop()
        stream = Unmarker(emit, request.tools) if emit else None
        abandoned = threading.Event()

        def pass_on(piece: str) -> None:
            if stream and not abandoned.is_set():
                stream.feed(piece)

        job = local_worker.Job(
            self._repo,
            system + [_turn(message) for message in messages],
            # A template has no way to list tools and forbid them.
            once_for(request.tools, declare_functions) if request.allow_calls else [],
            self._settings,
            self._stop,
            (lambda piece: loop.call_soon_threadsafe(pass_on, piece)) if stream else None,
            abandoned,
        )
        try:
            written = await asyncio.wrap_future(local_worker.submit(job))
        finally:
            abandoned.set()
        if stream:
            stream.finish()
        said = unmark(written.text, request.tools)
        return Reply(
            said.text,
            said.calls,
            written.usage,
            "length" if written.cut or said.cut else "stop",
            said.reasoning,
            model=self._repo,
            provider="local",
        )


def _turn(message: Message) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        turn["tool_call_id"] = message.call_id
    for call in message.calls:
        function = {"name": wire_name(call.name), "arguments": arguments_object(call.arguments)}
        turn.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return turn
