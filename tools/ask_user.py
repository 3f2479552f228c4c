"""Let the model put a question to a person."""

from fsm_agent.errors import ToolError
from fsm_agent.toolkit.context import AskUser
from fsm_agent.toolkit.tool import tool


@tool(idempotent=True)
def ask_user(question: str) -> AskUser:
    """Ask the user a question and wait for the answer. Use it only for what you cannot find out yourself.

    Args:
        question: One question that makes sense on its own.
    """
    if not question.strip():
        raise ToolError("The question is empty.")
    return AskUser(question)
