import asyncio
import json
import re
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from fsm_agent.testing import ScriptedModel, call

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import naive_vs_react
from contenders import CAP, CONTENDERS
from invented_world import Question, World
from scores import sign_test, wilson

WORLD = World("report")
SINGLE, PLAIN, OURS, CHECKED = CONTENDERS


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    return WORLD.tools(tmp_path_factory.mktemp("world"))


def attempt(contender, script, tools):
    model = ScriptedModel(script)
    return asyncio.run(CONTENDERS[contender](model, tools, "How much?")), model.requests


def captains_birthplace(request):
    """Solves the first shape of question from the tools' results alone."""
    task, last = request.messages[0].content, request.messages[-1].content
    if not request.allow_calls:
        return "I do not know."
    if last == task:
        ship = re.search(r"ship (\w+)", task)[1]
        return call("sql", query=f"SELECT captain FROM ships WHERE name = '{ship}'")
    if born := re.search(r"born in the town of (\w+)", last):
        return born[1]
    return call("search_files", query=json.loads(last.splitlines()[1])[0])


def run_example(monkeypatch, script, *words):
    monkeypatch.setattr(naive_vs_react, "resolve", lambda *_, **__: (ScriptedModel(script),))
    return CliRunner().invoke(naive_vs_react.main, ["--model", "local", "--limit", "1", *map(str, words)])


def test_only_the_loops_can_use_one_result_in_the_next_call(monkeypatch, tmp_path):
    result = run_example(monkeypatch, captains_birthplace, "--json", "--log", tmp_path / "log")
    printed = json.loads(result.stdout)
    assert [(score["right"], score["model_calls"]) for score in printed["scores"]] == [(0, 2), (1, 3), (1, 3), (1, 3)]
    assert [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()] == printed["results"]


def test_it_prints_the_guards_that_fired_and_draws_a_chart(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    result = run_example(monkeypatch, lambda _: call("calculator", expression="1"), "--chart", tmp_path / "chart.png")
    assert re.search(r"fsm-agent +repeating 1, stuck 1", result.stdout)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_failing_model_is_an_error_and_not_a_wrong_answer(monkeypatch):
    result = run_example(monkeypatch, [])
    assert result.exit_code == 1
    assert "no line" in result.stderr


def test_the_reported_set_has_other_names_and_new_shapes():
    tune = World("tune")
    assert not set(tune.names) & set(WORLD.names)
    assert {shape for shape, _ in tune.questions} < {shape for shape, _ in WORLD.questions}
    assert len({question.text for _, question in WORLD.questions}) >= 30
    assert World("report").questions == WORLD.questions


def test_no_question_gives_away_its_answer_or_a_step():
    for _, question in WORLD.questions:
        assert not WORLD.values(question.text) & {question.answer, *question.via}


def test_searching_for_the_names_in_a_question_does_not_find_its_answer(tools):
    for _, question in WORLD.questions:
        for name in WORLD.values(question.text):
            assert question.answer not in WORLD.values(tools[0](str(name)))


@pytest.mark.parametrize(
    ("answer", "right"),
    {
        "4200": True,
        "For 12 months at 350 it is **$4,200.00**.": True,
        "1. It is 350 a month.\n2. That makes 4200.": True,
        "": False,
        "350": False,
        "42000": False,
        "4200.5": False,
        "4100, 4200, 4300": False,
        "350 or 4200": False,
        f"It has a population of 4200. Its mayor is {WORLD.towns[0].mayor}.": False,
    }.items(),
)
def test_an_answer_is_right_only_if_it_commits_to_the_value(answer, right):
    assert WORLD.is_right(Question("How much in 12 months?", 4200, (350,)), answer) is right


def test_the_plain_loop_stops_at_its_cap(tools):
    tried, _ = attempt(PLAIN, lambda _: call("calculator", expression="1"), tools)
    assert (tried.answer, len(tried.replies)) == ("", CAP)


@pytest.mark.parametrize("bad", [call("sql", query="SELEC"), call("sql", text="x"), call("missing")])
def test_the_baselines_read_the_same_errors_as_ours(tools, bad):
    seen = {attempt(name, [bad, "no"], tools)[1][1].messages[2].content for name in (SINGLE, PLAIN, OURS)}
    assert len(seen) == 1


def test_the_custom_guards_send_back_a_guess_and_an_early_surrender(tools):
    tried, _ = attempt(CHECKED, ["41", call("calculator", expression="6 * 7"), "42"], tools)
    assert (tried.answer, tried.guards) == ("42", {"unsourced_number": 1})
    tried, _ = attempt(CHECKED, [call("missing"), "Sorry.", "It cannot be found."], tools)
    assert (tried.answer, tried.guards) == ("It cannot be found.", {"tool_failed": 1, "gave_up_early": 1})


def test_the_statistics_match_known_values():
    assert wilson(5, 10) == pytest.approx((0.2366, 0.7634), abs=1e-4)
    assert (sign_test(0, 0), sign_test(6, 0), sign_test(1, 9)) == (1, 2 / 64, 22 / 1024)
