"""The part of the fold that keeps the transcript valid: every call has one result, in the order of the calls."""

from typing import Any

from attrs import evolve

from fsm_agent.machine.facts import CallFinished, Compacted, Reply
from fsm_agent.machine.messages import Message, ToolCall, to_json
from fsm_agent.machine.reading import BadArguments, excerpt, read_arguments, signature
from fsm_agent.machine.state import Call, RunState

NOT_RUN = "This call was called off and did not run."
CUT_SHORT = "This call was cancelled while it ran. Its outcome is unknown: it may or may not have taken effect."
EDITED = "[A person changed the arguments. The call ran with {arguments}]\n"


def add(run: RunState, message: Message) -> None:
    if run.closed < len(run.calls):
        run.held.append(message)
    else:
        _append(run, message)


def _append(run: RunState, message: Message) -> None:
    run.messages.append(message)
    run.message_tokens += message.tokens


def add_reply(run: RunState, reply: Reply) -> None:
    run.uncounted_tokens = max(reply.usage.input_tokens - run.setup.tokens - run.message_tokens, 0)
    if reply.calls or reply.text.strip():  # The APIs refuse an empty message.
        _append(run, Message("assistant", reply.text, calls=reply.calls, opaque=reply.opaque))
    run.calls = [Call(index, call, arguments_of(call)) for index, call in enumerate(reply.calls)]
    run.closed = 0
    run.call_ids.update(call.id for call in reply.calls)


def arguments_of(call: ToolCall) -> Any:
    """The arguments as an object, or as the raw text if they are none."""
    try:
        return read_arguments(call.arguments)
    except BadArguments:
        return call.arguments


def close_call(run: RunState, result: CallFinished) -> None:
    call = run.calls[result.index]
    call.result, call.result_id = result, run.seq
    if result.outcome == "unknown" and run.has_side_effect(call):
        run.doubtful.add(call.digest)
    while run.closed < len(run.calls) and run.calls[run.closed].result:
        _append(run, _result_message(run, run.calls[run.closed]))
        run.closed += 1
    if run.closed == len(run.calls):
        _count_repeats(run)
        while run.held:
            _append(run, run.held.pop(0))


def _result_message(run: RunState, call: Call) -> Message:
    assert call.result
    content, limit = call.result.content, run.setup.limits.tool_result_chars
    run.results.setdefault(call.result_id, content)
    if len(content) > limit:
        content, run.excerpted = excerpt(content, limit, call.result_id), True
    if call.edited and call.attempts:
        content = EDITED.format(arguments=to_json(call.arguments)) + content
    failed = call.result.outcome != "ok"
    return Message(
        "tool", content, call.result.images, call_id=call.written.id, failed=failed, result_id=call.result_id
    )


def _count_repeats(run: RunState) -> None:
    tools = run.setup.tools_by_name
    run.repeats.add(
        [
            (signature(call.tool, call.arguments), (call.result.content, call.result.images))
            for call in run.calls
            if call.result and not (call.tool in tools and tools[call.tool].polling)
        ]
    )


def abandon_calls(run: RunState) -> None:
    """Give each open call a result, for the run is going on without them."""
    for call in run.open_calls:
        began = call.running or call.interrupted or call.child is not None
        close_call(run, CallFinished(call.index, *((CUT_SHORT, "unknown") if began else (NOT_RUN, "skipped"))))


def compacted(run: RunState, fact: Compacted) -> tuple[list[Message], int]:
    """The messages that a compaction leaves, and the place of the task among them."""
    kept = run.messages[fact.keep_from :]
    if fact.clip is not None:
        kept = [_clipped(run, message, fact.clip) for message in kept]
    note = [Message("user", fact.note)] if fact.note else []
    if run.task_index < fact.keep_from:
        return [run.messages[run.task_index], *note, *kept], 0
    return note + kept, run.task_index - fact.keep_from + len(note)


def _clipped(run: RunState, message: Message, clip: int) -> Message:
    if message.role != "tool" or len(message.content) <= clip:
        return message
    shorter = excerpt(run.results[message.result_id], clip, message.result_id)
    return evolve(message, content=min(shorter, message.content, key=len))


def compact(run: RunState, fact: Compacted) -> None:
    run.messages, run.task_index = compacted(run, fact)
    run.message_tokens = sum(message.tokens for message in run.messages)
    run.uncounted_tokens = 0
    run.excerpted = run.excerpted or fact.clip is not None
