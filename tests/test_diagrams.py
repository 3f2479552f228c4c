import html
import io
import os
import re
import runpy
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from fsm_agent.drawing import architecture_diagram, machine_diagram, run_diagram, traffic_diagram
from fsm_agent.errors import AgentError, MissingExtra, UsageError
from fsm_agent.machine.facts import Step
from fsm_agent.machine.setup import Architecture, Limits, Setup, ToolSpec
from fsm_agent.machine.table import Machine

DIAGRAMS = Path(__file__).parent.parent / "diagrams"
SVG = "{http://www.w3.org/2000/svg}"
SUFFIXES = [".dot", ".gv", ".mmd", ".mermaid", ".md", ".svg", ".png", ".pdf"]
NAMES = [
    'say "hi"',
    "a[b]{c}(d)|e:f",
    "back\\slash\\n\\N\\",
    '\\"',
    "<script>alert(1)</script>",
    "<b>",
    "審査 مراجعة",
    "&amp; #35;",
    "`x` *y* _z_ %% -->",
    "end",
    "start",
]
LAP = [("Think", None), ("Act", None), ("Act", "call_progressed"), ("CheckStop", None), ("Observe", None)]
ANSWER = [("Think", None), ("Act", None), ("CheckStop", None), ("Done", "completed")]


def setup_of(machine=None, **limits):
    machine = machine or Machine.react()
    return Setup(states=tuple(state.spec for state in machine.states), edges=machine.edges, limits=Limits(**limits))


def reviewed(name="Review", guard="passed", **options):
    return (
        Machine.react()
        .with_state(name, print, **options)
        .reroute("CheckStop", "completed", to=name)
        .with_transition(name, "Done", when=lambda run, limits: True, name=guard)
        .with_transition(name, "Nudge")
    )


def walk(moves, setup=None):
    steps = [Step(1, "Done", "Observe", None, None, datetime.now(UTC), setup or setup_of())]
    for dest, guard in moves:
        steps.append(Step(len(steps) + 1, steps[-1].dest, dest, guard, None, steps[0].at))
    return steps


def parts(diagram):
    return {group.get("id"): group for group in ElementTree.fromstring(diagram.svg).iter(f"{SVG}g")}


def labels(diagram):
    """The lines of text on each box and arrow of the rendered picture."""
    return {id: [text.text.strip() for text in part.findall(f"{SVG}text")] for id, part in parts(diagram).items()}


@pytest.fixture(params=["dot if there is one", "wheel"])
def renderer(request, monkeypatch):
    if request.param == "wheel":
        monkeypatch.setenv("PATH", "")


@pytest.fixture
def no_graphviz(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)


def test_every_row_is_drawn_with_its_guard():
    drawn = labels(machine_diagram(setup_of()))
    for edge in Machine.react().edges:
        if edge.source not in ("*", "Paused"):
            assert (edge.guard or "") in " ".join(drawn[f"{edge.source}_{edge.dest}"])
    assert drawn["Paused_Act"] == ["resumed, calls open"]
    assert "Any state leads to Done when cancelled." in drawn["graph0"]
    assert "Think_Done" not in drawn


def test_guards_show_the_real_limits_unless_they_are_the_users_own():
    limits = {"max_iterations": 7, "token_budget": 12_000, "context_tokens": 9_000, "repeat_window": 4}
    dot = machine_diagram(setup_of(**limits)).dot
    assert all(words in dot for words in ("(7 replies)", "(12,000 tokens)", "(> 9,000 tokens)", "(4 times)"))
    replaced = Machine.react().with_guard("CheckStop", "repeating", lambda run, limits: False)
    assert labels(machine_diagram(setup_of(replaced)))["CheckStop_Nudge"] == ["repeating", "no_answer"]


def test_the_main_loop_runs_straight_down_through_the_users_states(renderer):
    machine = reviewed().with_state("Plan", print).reroute("Observe", to="Plan").with_transition("Plan", "Think")
    texts = {
        text.text: text for text in ElementTree.fromstring(machine_diagram(setup_of(machine)).svg).iter(f"{SVG}text")
    }
    spine = [texts[name] for name in ("Observe", "Plan", "Think", "Act", "CheckStop", "Review", "Done")]
    across, down = ([float(text.get(axis)) for text in spine] for axis in "xy")
    assert max(across) - min(across) < 2
    assert down == sorted(down)


def test_implied_rows_appear_only_when_taken_and_in_plain_words():
    setup = setup_of(reviewed(max_visits=2))
    plain = labels(machine_diagram(setup))
    assert plain["state10"] == ["Review", "at most 2 visits"]
    assert "Paused_state10" not in plain
    moves = [("Review", "completed"), ("Paused", "needs_decision"), ("Review", "left_off_in_Review")]
    moves += [("Recover", "model_failed"), ("Review", "retry_in_Review"), ("Done", "cancelled")]
    drawn = labels(run_diagram(walk(ANSWER[:3] + moves, setup)))
    assert drawn["Paused_state10"] == ["resumed here ×1"]
    assert drawn["Recover_state10"] == ["retry ×1"]
    assert drawn["state10_Done"] == ["cancelled ×1"]


@pytest.mark.parametrize("name", NAMES)
def test_names_are_shown_as_typed(name, renderer):
    diagram = machine_diagram(setup_of(reviewed(name, guard=name)))
    drawn = labels(diagram)
    assert drawn["state10"] == drawn["state10_Done"] == [name]
    label = re.search(r'state10\("([^"<>`\\]*)"\)', diagram.mermaid)[1]
    assert html.unescape(re.sub(r"#(\d+);", r"&#\1;", label)) == name


def test_a_run_has_a_count_on_each_arrow_and_its_first_step_is_the_start():
    drawn = labels(run_diagram(walk(LAP * 2 + ANSWER)))
    assert drawn["Think_Act"] == ["replied ×3"]
    assert drawn["CheckStop_Done"] == ["completed ×1"]
    assert drawn["Done_Observe"] == ["next message"]
    assert labels(run_diagram(walk([*ANSWER, ("Observe", None)])))["Done_Observe"] == ["next message ×1"]


def test_a_run_at_a_step_shows_the_place_and_only_the_path_so_far():
    steps = walk(LAP * 2 + ANSWER)
    diagram = run_diagram(steps, at=3)
    assert [node.id for node in diagram.graph.nodes if node.tone == "here"] == ["Act"]
    assert [link.id for link in diagram.graph.links if link.tone == "here"] == ["Think_Act"]
    assert labels(diagram)["Think_Act"] == ["replied ×1"]
    for at in (0, -1, len(steps) + 1):
        with pytest.raises(UsageError, match="steps 1 to 15"):
            run_diagram(steps, at=at)


def test_traffic_joins_tables_and_shows_only_limits_that_they_share():
    counts = {("Done", "Observe", None): 1_205, ("CheckStop", "ForceAnswer", "iteration_limit"): 40}
    counts["CheckStop", "Gone", "old"] = 1
    drawn = labels(traffic_diagram([setup_of(max_iterations=3), setup_of(reviewed())], counts, runs=1_200))
    assert drawn["start_Observe"] == ["×1,200"]
    assert drawn["Done_Observe"] == ["next message ×5"]
    assert drawn["CheckStop_ForceAnswer"] == ["iteration_limit ×40"]
    assert ["Review"] in drawn.values() and ["Gone"] in drawn.values()
    assert "0 runs" in traffic_diagram([], {}, runs=0).svg


def test_the_architecture_marks_tools_and_opens_sub_agents():
    search, refund = ToolSpec("search", "", {}, idempotent=True), ToolSpec("refund", "", {}, approval="always")
    research = ToolSpec("research", "", {})
    child = Architecture("child", ("small",), (search,), (), (), "runs.db")
    parent = Architecture("shop", ("big", "spare"), (refund,), ("two\nlines",), ((research, child),), "runs.db")
    drawn = list(labels(architecture_diagram(parent)).values())
    for box in (["search", "(idempotent)"], ["refund", "(needs approval)"], ["research"], ["two\\nlines"], ["runs.db"]):
        assert drawn.count(box) == 1


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_saved_file_is_current_until_the_machine_changes(suffix, tmp_path, renderer, monkeypatch):
    diagram, path = machine_diagram(setup_of()), tmp_path / "new" / f"machine{suffix}"
    assert not diagram.is_current(path)
    assert diagram.save(str(path)) == path
    if suffix == ".png":
        Image.open(io.BytesIO(path.read_bytes())).verify()
    elif suffix != ".pdf":
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert diagram.is_current(path)
    assert not machine_diagram(setup_of(max_iterations=11)).is_current(path)


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"\.svg"):
        machine_diagram(setup_of()).save(tmp_path / "machine.docx")


def test_without_graphviz_text_works_and_pictures_name_the_fix(no_graphviz, tmp_path):
    diagram, path = machine_diagram(setup_of()), tmp_path / "machine.svg"
    assert diagram.dot.startswith("digraph") and diagram.mermaid.startswith("flowchart")
    assert "```mermaid\nflowchart" in diagram._repr_mimebundle_()["text/markdown"]
    path.write_text("old")
    with pytest.raises(MissingExtra, match=r"fsm-agent\[render\]"):
        diagram.save(path)
    assert path.read_text() == "old"


@pytest.mark.skipif(os.name == "nt", reason="The stand-in for dot is a shell script.")
def test_a_failing_dot_is_a_clear_error(tmp_path, monkeypatch):
    (tmp_path / "dot").write_text("#!/bin/sh\necho out of ink >&2\nexit 1\n")
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(AgentError, match="out of ink"):
        machine_diagram(setup_of()).save(tmp_path / "machine.png")
    assert not (tmp_path / "machine.png").exists()


def test_it_draws_itself_in_jupyter():
    diagram = machine_diagram(setup_of())
    assert "<svg" in diagram._repr_mimebundle_()["image/svg+xml"]
    assert re.fullmatch(r"<Diagram of the machine: 10 boxes, \d+ arrows>", repr(diagram))


def test_importing_it_does_not_load_graphviz():
    code = "import sys, fsm_agent.drawing; sys.exit('graphviz' in sys.modules or 'pygraphviz' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_committed_diagrams_are_current():
    samples = runpy.run_path(str(DIAGRAMS / "generate.py"))["samples"]()
    stale = [name for name, diagram in samples.items() if not diagram.is_current(DIAGRAMS / name)]
    assert not stale, "Run: python diagrams/generate.py"


def test_saving_into_a_readme_keeps_its_text(tmp_path, make):
    readme = tmp_path / "README.md"
    readme.write_text("# Mine\n")
    first, second = (make([], limits=Limits(max_iterations=n)).diagram() for n in (111, 222))
    first.save(readme)
    readme.write_text(readme.read_text() + "The end.\n")
    assert first.is_current(readme) and not second.is_current(readme)
    text = second.save(readme).read_text()
    assert text.startswith("# Mine\n") and text.endswith("```\nThe end.\n") and "111 " not in text
    assert second.is_current(readme)
