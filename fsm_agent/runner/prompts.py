"""Everything that the framework says to the model."""

from string import Template

from attrs import asdict, frozen

from fsm_agent.errors import UsageError


@frozen(kw_only=True)
class Prompts:
    """Replace any of them: `Agent(..., prompts=Prompts(repeating="..."))`. A `$name` is filled in; other text stays."""

    system: str = (
        "Solve the task step by step. Before each tool call, write one short thought on why you need it. "
        "Never guess what a tool can look up or compute. When the results answer the whole question, reply with the "
        "answer and call no tool. Leave out what was not asked."
    )
    output: str = "Your final answer must be one JSON value and nothing else, valid for this JSON Schema:\n$schema"
    text_protocol: str | None = None
    """For `protocol="text"`. None is the built-in description of the format."""

    # Nudge
    repeating: str = (
        "You are repeating the same tool calls. Try a different approach: other arguments, another tool, "
        "or answer with what you already know."
    )
    no_answer: str = "That was neither a tool call nor an answer. Call a tool, or give your whole final answer now."
    cut_off: str = "Your reply was cut off by the output limit. Give the whole answer again, more briefly."
    invalid_output: str = (
        "Your answer is not valid: $problem. Give the whole answer again, as JSON that fits the schema."
    )
    sent_back: str = "That was not accepted by $check. $note\nPut it right, then give your whole answer."

    # Recover
    tool_failed: str = (
        "The call to $tools failed. Work out why from its error, then fix the input or try another way. "
        "Never pretend that a failed call succeeded."
    )

    # ForceAnswer
    force_answer: str = (
        "You must stop now ($reason) and cannot call any more tools. Give your best final answer from what you have "
        "found so far, and say what is still unknown."
    )

    # Compact
    trimmed: str = "[Earlier messages were left out to save room. Do not redo what was already done.]"
    summarize: str = (
        "Summarise this work so that you can go on without it. Keep every fact, number and identifier that the task "
        "needs, and say which actions were already taken.\n\nTask: $task\n\n$transcript"
    )
    summary: str = "[A summary of earlier messages, which were left out to save room]\n$summary"

    # A user's state
    shared: str = "$state:\n$reply"
    state_rejected: str = "A person said no at $state. Reason: $reason"

    # In place of a tool's result
    failed: str = "Error: $error"
    unknown_tool: str = "Error: unknown tool $tool. The tools are: $tools."
    bad_arguments: str = "Error: $tool did not run, because $problem. Its parameters are: $schema"
    call_cut_off: str = "Error: $tool did not run, because the call was cut off by the output limit. Make it shorter."
    rejected: str = "A person rejected this call, so it did not run. Reason: $reason"
    declined: str = "The person declined to answer. Reason: $reason"
    stopped_early: str = "[The sub-agent did not finish ($reason), so this may be incomplete.]\n$answer"
    outcome_unknown: str = "Error: $error The outcome is unknown: the call may or may not have taken effect."

    def __attrs_post_init__(self) -> None:
        for name, prompt in asdict(self).items():
            if not isinstance(prompt, str) and (name, prompt) != ("text_protocol", None):
                raise UsageError(f"Prompts.{name} must be text, not {prompt!r:.80}.")


def fill(prompt: str, **values: object) -> str:
    return Template(prompt).safe_substitute(values)
