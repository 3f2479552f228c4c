"""The agents that naive_vs_react.py compares. All get the same model and tools, and the same text for a failed call."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from attrs import evolve, frozen
from invented_world import numbers_in

from fsm_agent import Agent, Limits, Machine, Message, Prompts, RunState, Tool, ToolError, Usage
from fsm_agent.machine.facts import Reply, reply_in
from fsm_agent.machine.messages import ToolCall, to_json
from fsm_agent.machine.reading import BadArguments, read_arguments
from fsm_agent.models import Model, Request
from fsm_agent.models.base import Emit
from fsm_agent.runner.prompts import fill

NEUTRAL = "You are a helpful assistant. Use the tools to answer the question."
ANSWER_NOW = Message("user", "Now answer the question.")
CAP = Limits().max_iterations
MOST_CORRECTIONS = 2

Tools = Sequence[Tool[..., Any]]


@frozen
class Attempt:
    """`guards` are those that changed the run's course."""

    answer: str
    replies: list[Reply]
    guards: Counter[str]

    @property
    def usage(self) -> Usage:
        return sum((reply.usage for reply in self.replies), Usage())


async def plain_loop(model: Model, tools: Tools, question: str, rounds: int | None = None) -> Attempt:
    """Run the calls of each reply until one has none. After `rounds` of calls, ask for the answer instead."""
    messages, replies = [Message("user", question)], list[Reply]()
    specs = tuple(tool.spec for tool in tools)
    for number in range(CAP):
        last = number == rounds
        reply = await model.reply(Request(NEUTRAL, messages, specs, (ANSWER_NOW,) if last else (), not last))
        replies.append(reply)
        if last or not reply.calls:
            return Attempt(reply.text, replies, Counter())
        calls = tuple(evolve(call, id=call.id or f"call{number}_{at}") for at, call in enumerate(reply.calls))
        messages.append(Message("assistant", reply.text, calls=calls, opaque=reply.opaque))
        messages += [await asyncio.to_thread(result_of, call, tools) for call in calls]
    return Attempt("", replies, Counter())


def result_of(call: ToolCall, tools: Tools) -> Message:
    prompts, named = Prompts(), {tool.name: tool for tool in tools}
    if (tool := named.get(call.name)) is None:
        error = fill(prompts.unknown_tool, tool=call.name, tools=", ".join(named))
    else:
        try:
            return Message(
                "tool", tool(**tool.parameters.check(read_arguments(call.arguments)).values), call_id=call.id
            )
        except BadArguments as problem:
            error = fill(prompts.bad_arguments, tool=call.name, problem=problem, schema=to_json(tool.spec.parameters))
        except ToolError as problem:
            error = fill(prompts.failed, error=problem)
    return Message("tool", error, call_id=call.id, failed=True)


async def state_machine(model: Model, tools: Tools, question: str, machine: Machine | None = None) -> Attempt:
    run = await Agent(model, tools=tools, machine=machine, store=":memory:").arun(question)
    replies = [reply for step in run.steps if (reply := reply_in(step.fact))]
    steered = [step.guard for step in run.steps if step.dest in ("Nudge", "Recover", "ForceAnswer") and step.guard]
    return Attempt(run.answer or "", replies, Counter(steered))


def may_send_back(run: RunState) -> bool:
    """An honest "it cannot be found" must get through in the end."""
    corrections = sum(message.role == "user" for message in run.messages[run.task_index + 1 :])
    return run.answered and corrections < MOST_CORRECTIONS


def gave_up_early(run: RunState, limits: Limits) -> bool:
    """The last tool call failed, so the task is not done. Call a tool again."""
    results = [message for message in run.messages if message.role == "tool"]
    return may_send_back(run) and bool(results) and results[-1].failed


def unsourced_number(run: RunState, limits: Limits) -> bool:
    """The answer has a number that no tool gave. Look it up or compute it with a tool."""
    given = numbers_in("\n".join(message.content for message in run.messages if message.role != "assistant"))
    return may_send_back(run) and not numbers_in(run.answer or "") <= given


CHECKED = (
    Machine.react()
    .with_transition("CheckStop", "Nudge", when=gave_up_early, before="completed")
    .with_transition("CheckStop", "Nudge", when=unsourced_number, before="completed")
)
CONTENDERS: dict[str, Callable[[Model, Tools, str], Awaitable[Attempt]]] = {
    "single pass": partial(plain_loop, rounds=1),
    "plain loop": plain_loop,
    "fsm-agent": state_machine,
    "fsm-agent + 2 custom guards": partial(state_machine, machine=CHECKED),
}


class SharedReplies:
    """Gives the same reply to the same request, so that two contenders differ by design and not by luck."""

    def __init__(self, model: Model) -> None:
        self.name = model.name
        self._model = model
        self._replies: dict[str, Reply] = {}

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        key = repr((request.system, [*request.messages, *request.tail], request.allow_calls))
        if key not in self._replies:
            self._replies[key] = await self._model.reply(request)
        return self._replies[key]
