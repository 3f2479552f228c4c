"""The docs' code runs, and what they list is what there is."""

import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import fsm_agent
from fsm_agent import MCP, Machine, models
from fsm_agent.cli.common import group
from fsm_agent.store import store
from fsm_agent.testing import ScriptedModel

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


def just_answer(request):
    if "JSON Schema:" not in request.system:
        return "YES"
    properties = json.loads(request.system.rpartition("\n")[2])["properties"]
    return json.dumps({name: {"string": "a", "integer": 1}[part["type"]] for name, part in properties.items()})


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Named models, servers and databases give way to stand-ins."""
    resolve, open_store = models.resolve, store._open

    def scripted(model, **options):
        return tuple(
            m if isinstance(m, ScriptedModel) else ScriptedModel(just_answer) for m in resolve(model, **options)
        )

    async def no_tools(mcp):
        return ()

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(models, "resolve", scripted)
    monkeypatch.setattr(store, "_open", lambda at, create: open_store("pg.db" if "://" in at else at, create))
    monkeypatch.setattr(MCP, "load_tools", no_tools)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in text_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, offline):
    names = {"__name__": "builtins"}
    for language, file, code in BLOCK.findall(text_of(page)):
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "sql":
            with closing(sqlite3.connect("runs.db")) as db:
                db.executescript(code)
        elif language == "sh" and page.name == "tutorial.md":
            subprocess.run(["sh", "-ec", code], check=True, stdin=subprocess.DEVNULL)
    assert len(names) > 2


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_exist(page):
    text = text_of(page)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.+)", text_of(linked), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    for name, rest in re.findall(r"(?:^|[`/]|=\S+ )fsm-agent ([a-z]+)([^`\n]*)", text, re.MULTILINE):
        options = {option for parameter in group.commands[name].params for option in parameter.opts}
        assert set(re.findall(r" (--?[a-z-]+)", rest)) <= options


def test_the_page_on_the_command_line_lists_each_command_and_real_options():
    rows = dict(re.findall(r"^\| `([a-z]+)([^`]*)` \|", text_of("docs/cli.md"), re.MULTILINE))
    assert rows.keys() == group.commands.keys()
    for name, rest in rows.items():
        assert set(re.findall(r"--?[a-z][a-z-]*", rest)) <= {o for p in group.commands[name].params for o in p.opts}


def test_the_table_in_the_docs_is_the_table():
    rows = [
        f"| {edge.source.replace('*', 'Any but Done')} | {f'`{edge.guard}`' if edge.guard else 'otherwise'} "
        f"| {edge.meaning} | {edge.dest} |"
        for edge in Machine.react().edges
    ]
    assert "\n".join(rows) in text_of("docs/machine.md")


def test_the_reference_has_every_public_name():
    reference = text_of("docs/reference.md")
    public = [name for cls in (fsm_agent.Agent, fsm_agent.Run, fsm_agent.Store) for name in vars(cls) if name[0] != "_"]
    assert [name for name in (*fsm_agent.__all__, *public) if not re.search(rf"(`|# ){name}\b", reference)] == []
