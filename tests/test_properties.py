"""Whatever the model says, a run ends within its limits, with a transcript that an API would accept."""

from contextlib import suppress

from helpers import check_transcript
from hypothesis import given
from hypothesis import strategies as st

from fsm_agent import Agent, Limits, ModelError, Store, tool
from fsm_agent.machine.facts import Forced, Reply
from fsm_agent.machine.messages import ToolCall
from fsm_agent.models import ModelFailure
from fsm_agent.testing import ScriptedModel, assert_replays

texts = st.sampled_from(["", "Thought: hm", "FINAL ANSWER: 4", "x" * 900]) | st.text(st.characters(), max_size=8)
calls = st.builds(
    ToolCall,
    st.sampled_from(["", "a", "a b", "fsm000001"]),
    st.sampled_from(["grow", "grow", "risky", "fail", "nope", "read_stored_result"]),
    st.sampled_from(['{"n": 1}', '{"n": 1}', '{"n": 5000}', "", "{", '{"result_id": 5}']) | texts,
)
replies = st.builds(
    Reply, texts, st.lists(calls, max_size=3).map(tuple), finish=st.sampled_from(["stop"] * 6 + ["length", "refusal"])
)
failures = st.builds(ModelFailure, st.just("down"), transient=st.booleans(), overflow=st.booleans())
limits = st.builds(
    Limits,
    max_iterations=st.integers(1, 8),
    token_budget=st.none() | st.integers(1, 5000),
    context_tokens=st.sampled_from([900, 100_000]),
    tool_result_chars=st.sampled_from([50, 20_000]),
    backoff=st.just(0),
)


def grow(n: int) -> str:
    return "y" * n


def fail(n: int) -> None:
    raise TimeoutError


TOOLS = [tool(grow, idempotent=True), tool(grow, name="risky", approval=True), tool(fail)]
STORE = Store(":memory:")


@given(
    st.lists(replies | replies | replies | failures, min_size=1, max_size=12), limits, st.randoms(use_true_random=False)
)
def test_any_sequence_of_replies_ends_within_the_limits(lines, limits, random):
    model = ScriptedModel(lambda request: lines[(len(model.requests) - 1) % len(lines)])
    agent = Agent(model, tools=TOOLS, limits=limits, store=STORE)
    run_id = agent.submit("Go")
    for _ in range(30):
        with suppress(ModelError):
            agent.resume(run_id)
        for item in STORE.pending():
            random.choice([STORE.approve, STORE.reject, lambda item_id: STORE.resolve(item_id, "ok")])(item.id)
        if (run := STORE.get(run_id)).status == "done":
            break
    else:
        assert run.error, "only a model that keeps failing may keep a run from ending"
        STORE.cancel(run_id)
        run = STORE.get(run_id)
    assert sum(isinstance(step.fact, Reply) for step in run.steps) <= limits.max_iterations
    assert sum(isinstance(step.fact, Forced) for step in run.steps) <= 1
    assert [step.source for step in run.steps[1:]] == [step.dest for step in run.steps[:-1]]
    assert run.status == "cancelled" or run.answer
    for messages in (run.messages, *(request.messages for request in model.requests)):
        check_transcript(messages)
    assert_replays(agent, STORE.export(run_id))
    assert Store(":memory:").import_run(STORE.export(run_id)).steps == run.steps
