"""What a user may hand in as a task or a message."""

from collections.abc import Sequence

from fsm_agent.errors import UsageError
from fsm_agent.machine.facts import UserMessage
from fsm_agent.machine.messages import Image, valid_text

MAX_TASK_CHARS = 10_000_000

Task = str | Image | Sequence[str | Image]


def user_message(task: Task, key: str | None = None) -> UserMessage:
    parts = task if isinstance(task, list | tuple) else [task]
    if not all(isinstance(part, str | Image) for part in parts):
        raise UsageError(f"A task is text, an Image or a list of them, not {task!r:.80}.")
    text = "\n\n".join(part for part in parts if isinstance(part, str))
    images = tuple(part for part in parts if isinstance(part, Image))
    if not (text.strip() or images):
        raise UsageError("The task is empty.")
    if len(text) > MAX_TASK_CHARS:
        raise UsageError(f"The task has {len(text):,} characters; the limit is {MAX_TASK_CHARS:,}.")
    return UserMessage(valid_text(text), images, None if key is None else str(key))
