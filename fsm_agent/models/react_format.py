"""Reading and writing the Thought / Action / Observation format."""

import re
from contextlib import suppress

from attrs import frozen

from fsm_agent.machine.messages import Message, ToolCall
from fsm_agent.machine.reading import as_thought, read_json, split_answer
from fsm_agent.models.react_actions import (
    FINISH,
    LABEL,
    ToolFinder,
    arguments_for,
    kind_of,
    read_action,
    read_bracketed,
)

BARE_FINISH = re.compile(r"^[ \t*`]*finish\[", re.I | re.MULTILINE)
_HEADING = re.compile(r"^[#*]+ ?(thought|action input|action|observation|final answer)\**(?=[ \r]*$)", re.I | re.M)


@frozen
class Turn:
    """What counts in a model's text. `whole`: it went on after its last call, so no limit cut that off."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    whole: bool = False


def read_turn(text: str, finder: ToolFinder) -> Turn:
    """Keep the thought and the actions, or else the answer. Whatever follows an action's own lines is made up."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            read_json(text)
            return Turn(text)  # A typed answer, in which a label is data.
    if _HEADING.match(text.lstrip()):  # Further down an answer, such a heading is its own.
        text = _HEADING.sub(r"\1:", text)
    labels = _labels(text, finder)
    lead = text[: labels[0].start()] if labels else text
    calls: list[ToolCall] = []
    answer: int | str | None = None
    end, closed = 0, True
    for label in labels:
        kind = kind_of(label)
        if label.start() < end or kind == "actioninput":
            continue
        if calls and (kind != "action" or text[end : label.start()].strip("` \t\r\n")):
            break
        if kind == "observation" and answer is None:
            return Turn(_thought(lead) if lead.strip() else "", whole=True)
        if kind == "finalanswer" and answer is None:
            answer = label.end()
        if kind != "action" or not (action := read_action(text, label.end(), finder)):
            continue
        tool = finder.find(action.name)
        if not tool and action.name.casefold() in FINISH:
            if calls or answer is not None:
                break
            answer = _finish(action.value) if action.closed else ""
        elif tool or answer is None:  # In an answer, "Action:" is prose unless it names a tool.
            arguments = arguments_for(action.value, tool) if action.closed else action.value
            calls.append(ToolCall("", tool.name if tool else action.name, arguments))
        else:
            continue
        end, closed = action.end, action.closed
    if calls:
        return Turn(lead, tuple(calls), closed and bool(text[end:].strip()))
    if answer is None and (bare := BARE_FINISH.search(text)):
        action = read_bracketed("finish", text, bare.end() - 1)
        lead, answer = text[: bare.start()], action.value if action.closed else ""
    if answer is None:
        labelled = LABEL.match(text.lstrip()) and split_answer(text)[1] == text.strip()
        return Turn(_thought(text) if labelled else text)
    said = text[answer:] if isinstance(answer, int) else answer
    return Turn(lead + answer_label(lead) + said.strip())


def answer_label(lead: str) -> str:
    """What goes between the text before an answer and the answer."""
    return ("\n" if lead and not lead.endswith("\n") else "") + "Final Answer: "


def _labels(text: str, finder: ToolFinder) -> list[re.Match[str]]:
    """All but the thoughts. Within a line of a text that has kept to no format so far, a label may be prose."""
    labels, in_format = [], False
    for label in LABEL.finditer(text):
        action = read_action(text, label.end(), finder) if label[2] == "Action" and not in_format else None
        in_format = bool(
            in_format or label[1] or kind_of(label) == "finalanswer" or (action and finder.find(action.name))
        )
        if in_format and kind_of(label) != "thought":
            labels.append(label)
    return labels


def _thought(text: str) -> str:
    """Text that will not be taken for an answer."""
    return text if not split_answer(text)[1] else f"Thought: {_unlabelled(text)}"


def _unlabelled(text: str) -> str:
    label = LABEL.match(text := text.strip())
    return text[label.end() :].strip() if label and kind_of(label) == "thought" else text


def _finish(value: str) -> str:
    with suppress(ValueError):
        if isinstance(said := read_json(value), str):
            return said
    return value


def write_turn(message: Message) -> str:
    """A past reply as the model should have written it, whichever protocol it really used."""
    if not message.calls:
        return message.content
    thought = _unlabelled(as_thought(message.content))
    actions = [f"Action: {call.name}\nAction Input: {call.arguments}" for call in message.calls]
    return "\n".join([f"Thought: {thought}", *actions] if thought else actions)
