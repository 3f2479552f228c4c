"""Whole runs on each API."""

import json

import pytest
from loopback import Loopback, Raw, Say
from test_models_recorded import records

from fsm_agent import Agent, Image, Limits, ModelError, tool
from fsm_agent.machine.setup import wire_name
from fsm_agent.models.base import Retracted, TextDelta

NAMES = ["m", "openai:m", "anthropic:m"]
every_api = pytest.mark.parametrize("name", NAMES)


def agent_on(server, name, store=":memory:", **options):
    return Agent(name, base_url=server.url, store=store, limits=Limits(backoff=0), **options)


def lookup(key: str) -> str:
    """Look a record up."""
    return f"record {key}"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("trajectory", records("react_trajectories.json"))
def test_the_react_papers_trajectories_run_through_the_text_protocol(trajectory, streamed):
    steps, asked = trajectory["steps"], []

    def named(name):
        def act(query: str) -> str:
            asked.append((name, query))
            return steps[len(asked) - 1]["observation"]

        return tool(act, name=name, description=name)

    with Loopback(*(step["raw"] for step in steps)) as server:
        agent = agent_on(server, "m", protocol="text", tools=[named("Search"), named("Lookup")])
        if streamed:
            list(stream := agent.stream(trajectory["question"]))
        run = stream.run if streamed else agent.run(trajectory["question"])
    assert (run.answer, run.stop_reason) == (trajectory["answer"], "completed")
    assert asked == [(step["action"], step["action_input"]) for step in steps[:-1]]
    thoughts = [entry["content"] for entry in run.trace if entry["type"] == "thought"]
    assert thoughts == [step["thought"].strip() for step in steps]
    assert server.requests[-1].body["messages"][-1]["content"] == f"Observation: {steps[-2]['observation']}"


@every_api
@pytest.mark.parametrize("case", records("bfcl.jsonl"))
def test_benchmark_calls_reach_their_tools_unchanged(case, name):
    received = []

    def declared(spec):
        async def record(**arguments):
            received.append({"name": spec["name"], "arguments": arguments})

        return tool(record, **spec)

    calls = [(wire_name(call["name"]), call["arguments"]) for call in case["calls"]]
    with Loopback(Say(calls=calls), "done") as server:
        run = agent_on(server, name, tools=[declared(spec) for spec in case["tools"]]).run(case["question"])
    assert run.answer == "done"
    assert sorted(map(json.dumps, received)) == sorted(map(json.dumps, case["calls"]))
    offered = [each.get("function", each) for each in server.requests[0].body["tools"]]
    schemas = [each.get("parameters") or each["input_schema"] for each in offered]
    assert schemas == [spec["parameters"] for spec in case["tools"]]


@pytest.mark.parametrize("protocol", ["native", "text"])
@pytest.mark.parametrize("second", NAMES)
@pytest.mark.parametrize("first", NAMES)
def test_a_run_resumes_on_any_model_and_only_its_maker_gets_the_reasoning(first, second, protocol, tmp_path):
    options = {"store": tmp_path / "runs.db", "tools": [tool(lookup, approval=True)]}
    with Loopback(Say("Looking.", [("lookup", {"key": "a"}, "")], reasoning="Secretly"), "done") as server:
        paused = agent_on(server, first, **options).run("Go")
        later = agent_on(server, second, protocol=protocol, **options)
        later.store.approve(paused.pending[0].id)
        assert later.resume(paused.id).answer == "done"
    sent = json.dumps(server.requests[-1].body)
    assert "record a" in sent
    assert ("Secretly" in sent) == (first == second and protocol == "native")


@every_api
def test_empty_and_repeated_ids_and_odd_text_leave_a_valid_transcript(name):
    twice = Say(
        "\0 \ud800", [("lookup", {"key": "a"}, "same"), ("lookup", {"key": "\ud800"}, "same")], reasoning="\ud800"
    )
    with Loopback(twice, Say(calls=[("lookup", "{", ""), ("no such", {}, "same")]), Say(), "done") as server:
        assert agent_on(server, name, tools=[lookup]).run("Go").answer == "done"


@every_api
def test_a_broken_stream_is_retracted_and_counted_once(name):
    say = Say("Looking.", [("lookup", {"key": "a"})])
    with Loopback(Say(say.text, say.calls, events=-3), say, "done") as server:
        events = list(stream := agent_on(server, name, tools=[lookup]).stream("Go"))
    (retraction,) = (place for place, event in enumerate(events) if isinstance(event, Retracted))
    assert "".join(event.text for event in events[retraction:] if isinstance(event, TextDelta)) == "Looking.done"
    assert [entry["type"] for entry in stream.run.trace].count("action") == 1
    assert stream.run.usage.input_tokens == 20


@pytest.mark.parametrize(
    ("protocol", "cut"),
    [
        ("native", Say(calls=[("lookup", "")], cut=True)),
        ("native", '<tool_call>{"name": "lookup", "arguments": {"key": "a'),
        ("text", Say("Action: lookup\nAction Input: abc", cut=True)),
    ],
)
def test_a_call_that_was_cut_off_never_runs(protocol, cut):
    with Loopback(cut, "done") as server:
        run = agent_on(server, "m", protocol=protocol, tools=[lookup]).run("Go")
    (observation,) = (entry["content"] for entry in run.trace if entry["type"] == "observation")
    assert "cut off" in observation


def refusal(message):
    return Raw({"error": {"type": "invalid_request_error", "message": message}}, 400)


def test_thinking_whose_prefix_has_changed_is_left_out_from_then_on():
    def dump() -> str:
        """So long a result brings the tool that reads excerpts, which changes the prefix."""
        return "x" * 500_000

    def claude(seen):
        if "First thoughts" in json.dumps(seen.body):
            return refusal("messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to...")
        return Say(calls=[("lookup", {"key": "a"})], reasoning="Second thoughts")

    with Loopback(Say(calls=[("dump", {})], reasoning="First thoughts"), claude, claude, "done") as server:
        assert agent_on(server, "anthropic:m", tools=[dump, lookup]).run("Go").answer == "done"
    sent = json.dumps(server.requests[-1].body)
    assert ("First thoughts" in sent, "Second thoughts" in sent) == (False, True)


def test_a_refusal_of_reasoning_is_tried_again_only_once():
    refused = refusal("The encrypted content for item rs_1 could not be verified.")
    with Loopback(Say(calls=[("lookup", {"key": "a"})], reasoning="Hmm"), refused) as server:
        with pytest.raises(ModelError, match="encrypted"):
            agent_on(server, "openai:m", tools=[lookup]).run("Go")
        assert ["sealed" in json.dumps(seen.body) for seen in server.requests] == [False, True, False]


@every_api
def test_a_tools_image_that_is_refused_does_not_end_the_run(name):
    def shoot() -> Image:
        """Take a picture."""
        return Image("data:image/png;base64,iVBORw==")

    with Loopback(Say(calls=[("shoot", {})]), refusal("image exceeds 5 MB maximum"), "done") as server:
        assert agent_on(server, name, tools=[shoot]).run("Go").answer == "done"
    sent = json.dumps(server.requests[-1].body)
    assert ("iVBORw" in sent, "could not be shown" in sent) == (False, True)


@every_api
def test_a_refused_key_stops_the_run_and_is_not_stored(name):
    with Loopback(Raw({"error": {"message": "Bad key sk-top-secret"}}, 401)) as server:
        agent = agent_on(server, name, api_key="sk-top-secret")
        with pytest.raises(ModelError, match="Bad key") as error:
            agent.run("Go", run_id="r")
    assert len(server.requests) == 1
    assert "top-secret" not in f"{error.value} {agent.store.export('r')}"
