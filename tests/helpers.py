"""Small parts that many tests share."""

import time

from fsm_agent import tool


def path(run):
    return [step.dest for step in run.steps]


def guards(run):
    return [step.guard for step in run.steps if step.guard]


def said(run, kind):
    return [item["content"] for item in run.trace if item["type"] == kind]


def check_transcript(messages):
    """What every API demands: each call has one result, straight after it and in order, and no id repeats."""
    owed, seen = [], set()
    for message in messages:
        if message.role == "tool":
            assert owed and message.call_id == owed.pop(0)
            continue
        assert not owed
        assert message.content.strip() or message.calls or message.images
        owed = [call.id for call in message.calls]
        assert all(owed) and len(set(owed)) == len(owed) and seen.isdisjoint(owed)
        seen.update(owed)
    assert not owed
    assert messages[0].role == "user"


def recorder(name="pay", **options):
    """A tool with a side effect, and the list of its effects."""
    effects = []

    def pay(amount: int) -> str:
        """Pay an amount."""
        effects.append(amount)
        return f"paid {amount}"

    return tool(pay, name=name, **options), effects


def echo(text: str) -> str:
    """Say it back."""
    return text


def replies_so_far(request):
    return sum(message.role == "assistant" for message in request.messages)


def by_position(*lines):
    """A script with no memory, for runs that are resumed: the transcript says which line is next."""
    return lambda request: lines[min(replies_so_far(request), len(lines) - 1)]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value
