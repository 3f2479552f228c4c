"""Compact: make the next request fit. The journal keeps everything."""

from attrs import evolve

from fsm_agent.errors import ModelError
from fsm_agent.machine import transcript
from fsm_agent.machine.facts import Compacted, Halted, ModelFailed
from fsm_agent.machine.messages import CHARS_PER_TOKEN, Message
from fsm_agent.machine.reading import excerpt
from fsm_agent.machine.setup import Limits
from fsm_agent.machine.state import RunState
from fsm_agent.models.base import Request
from fsm_agent.runner.prompts import Prompts, fill
from fsm_agent.runner.session import Session
from fsm_agent.runner.thinking import ask_model, cost_only

SHORTEST_EXCERPT = 200


async def compact(session: Session) -> Compacted | Halted | ModelFailed:
    run, kit = session.run, session.kit
    fact = plan_cut(run, kit.limits, kit.prompts)
    if fact is None:
        said = f"The provider said: {run.failure.error}" if run.overflowed and run.failure else ""
        error = (
            f"The instructions, the tools, the task and the latest exchange do not fit the context, even as excerpts. "
            f"{said or f'Limits.context_tokens is {kit.limits.context_tokens}.'}"
        )
        session.halt = ModelError(error)
        return Halted(error)
    summarized = await _summarized(session, fact) if kit.compaction == "summarize" and fact.note else fact
    session.memo = {}
    return summarized


def _room(run: RunState, limits: Limits) -> int:
    """What a request may take, by our count."""
    ours = run.setup.tokens + run.message_tokens
    room = limits.context_tokens * ours // max(run.context_tokens, 1)
    return min(room, ours * 3 // 4) if run.overflowed else room


def _size(run: RunState, fact: Compacted) -> int:
    return run.setup.tokens + sum(message.tokens for message in transcript.compacted(run, fact)[0])


def plan_cut(run: RunState, limits: Limits, prompts: Prompts) -> Compacted | None:
    """Drop the oldest exchanges, and cut the latest results only if that is not enough. None if nothing fits."""
    room = _room(run, limits)
    # Going down to half makes compactions rare, and a provider's prompt cache is lost at each.
    keep_from = _first_kept(run, room // 2 - run.setup.tokens - run.messages[run.task_index].tokens)
    drops_some = any(at != run.task_index for at in range(keep_from))
    fact = Compacted(keep_from, prompts.trimmed) if drops_some else Compacted(0)
    clip = limits.tool_result_chars
    while _size(run, fact) > room and clip > SHORTEST_EXCERPT:
        clip = max(clip // 2, SHORTEST_EXCERPT)
        fact = evolve(fact, clip=clip)
    size = _size(run, fact)
    shrunk = size < run.setup.tokens + run.message_tokens
    return fact if size <= limits.context_tokens and (shrunk or not run.overflowed) else None


def _first_kept(run: RunState, tokens: int) -> int:
    """The oldest message that is kept. It is never a result, so no call is parted from its own."""
    messages = run.messages
    latest = next((at for at in range(len(messages) - 1, run.task_index, -1) if messages[at].role == "assistant"), None)
    first = run.task_index if latest is None else latest
    for at in range(len(messages) - 1, -1, -1):
        tokens -= 0 if at == run.task_index else messages[at].tokens
        if tokens < 0:
            break
        if messages[at].role != "tool":
            first = min(first, at)
    return first


async def _summarized(session: Session, trimmed: Compacted) -> Compacted | ModelFailed:
    run, prompts = session.run, session.kit.prompts
    room = _room(run, session.kit.limits)
    dropped = "\n\n".join(map(_spelled_out, run.messages[: trimmed.keep_from]))
    chars = room * CHARS_PER_TOKEN
    prompt = fill(prompts.summarize, task=excerpt(run.task, chars // 8), transcript=excerpt(dropped, chars * 3 // 4))
    question = Message("user", prompt)
    reply = await ask_model(session, Request("", [question]), question.tokens)
    if isinstance(reply, ModelFailed):
        return trimmed if reply.overflow else reply
    paid = evolve(trimmed, summary=cost_only(reply))
    spare = max(room - _size(run, trimmed), 0) * CHARS_PER_TOKEN // 2
    fact = evolve(paid, note=fill(prompts.summary, summary=excerpt(reply.text.strip(), spare)))
    return fact if reply.text.strip() and _size(run, fact) <= room else paid


def _spelled_out(message: Message) -> str:
    return f"{message.role}: {message.content}" + "".join(f"\n{call.name}({call.arguments})" for call in message.calls)
