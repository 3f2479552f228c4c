"""The command, as a real process against a loopback server."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from helpers import eventually
from loopback import Loopback, Raw, Say

TOOLS = '''
import pathlib, time
from fsm_agent import tool

@tool(approval=lambda arguments: arguments["amount"] > 100)
def refund(amount: int) -> str:
    """Refund an amount."""
    print("noise")
    with open(pathlib.Path(__file__).with_name("ledger"), "a") as ledger:
        ledger.write(f"{amount} ")
    time.sleep(120 if amount == 0 else 0)
    return "refunded"
'''
APP = """
from fsm_agent import Agent, Limits
from fsm_agent.testing import ScriptedModel
agent = Agent(ScriptedModel(lambda request: "Hello"), limits=Limits(max_iterations={}))
"""
COMMAND = [sys.executable, "-m", "fsm_agent"]
SUM = (Say("Adding.", [("calculator", {"expression": "19 + 23"})]), "It is \x1b[31m42.")


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "shop.py").write_text(TOOLS)

    def run(*words, code=0, cwd=tmp_path, **env):
        done = subprocess.run(
            [*COMMAND, *map(str, words)], cwd=cwd, env=os.environ | env, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        if code and "Error" in done.stderr:
            assert done.stderr.count("\n") == 1 or "Using" in done.stderr
        return done.stderr if code else json.loads(done.stdout) if "--json" in words else done.stdout

    return run


def suggested(output, subcommand):
    line = next(line for line in output.splitlines() if f"fsm-agent {subcommand}" in line)
    return shlex.split(line.partition("fsm-agent ")[2], comments=True)


def test_a_run_is_printed_stored_and_walked(cli, tmp_path):
    with Loopback(*SUM) as server:
        printed = cli("run", "Add", "--model", "any", "--base-url", server.url, "--run-id", "r", FORCE_COLOR="1")
    assert "\x1b[33m" in printed and "\\x1b[31m42" in printed and "cost unknown" in printed
    assert "done" in cli("runs") and [run["id"] for run in cli("runs", "--json")] == ["r"]
    assert "Adding." in cli("show", "r") and cli("show", "r", "--json")["trace"][2] == {
        "type": "observation",
        "content": "42",
    }
    walked = cli("replay", "r")
    assert "11  CheckStop -> Done [completed]" in walked and "\x1b" not in walked
    assert "a whole, valid answer" in cli("replay", "r", "--step", 11)
    assert cli("replay", "r", "--json")[2]["fact"]["kind"] == "Reply"
    assert cli("verify", "r", "--json")["verified"]

    cli("export", "r", "-o", "r.json")
    assert "<html" in cli("export", "r", "--html")
    assert cli("import", "r.json", "--store", "other.db", "--json")["status"] == "done"
    assert "--agent" in cli("send", "r", "More", "--store", "other.db", code=1)
    assert cli("fork", "r", "--at", 5, "--run-id", "f", "--json")["status"] == "running" and "waiting" in cli("runs")
    assert cli("prune", "--older-than", "0s", "--json") == ["r"]
    assert cli("cancel", "f", "--json")["status"] == "cancelled" and cli("delete", "f", "--json") == ["f"]


def test_streaming_prints_the_words_and_the_steps(cli):
    with Loopback(*SUM) as server:
        printed = cli("run", "Add", "--model", "any", "--base-url", server.url, "--stream")
    assert printed.index("Adding.") < printed.index("Think -> Act") and server.requests[0].body["stream"]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_replay_steps_by_key(cli, tmp_path):
    import pty

    with Loopback(*SUM) as server:
        cli("run", "Add", "--model", "any", "--base-url", server.url, "--run-id", "r")
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, "replay", "r"], cwd=tmp_path, stdin=theirs, stdout=theirs) as process:

        def press(key, expected):
            import termios

            eventually(lambda: not termios.tcgetattr(theirs)[3] & termios.ICANON)
            os.write(ours, key)
            screen = b""
            while expected not in screen:
                screen += os.read(ours, 4096)
            return screen

        assert b"Think -> Act" not in press(b" ", b"Observe -> Think")
        press(b"\x1b[D", b"start -> Observe")
        press(b"f", b"What the model sees")
        press(b"e", b"End of the run")
        assert process.wait(60) == 0
    os.close(ours)
    os.close(theirs)


def test_the_printed_commands_take_an_approval_to_its_end_from_any_folder(cli, tmp_path):
    store = tmp_path / "my runs.db"
    with Loopback(Say(calls=[("refund", {"amount": 500})]), "Refunded.", "You are welcome.") as server:
        cli("run", "Refund", "--model", "any", "--base-url", server.url, "--tools", "shop.py", "--store", store)
        inbox = cli("pending", "--store", store)
        assert "amount" in cli(*suggested(inbox, "approve"), "--arguments", '{"amount": "x"}', code=1)
        decided = cli(*suggested(inbox, "approve"), "--arguments", '{"amount": 50}')
        assert "already approved" in cli(*suggested(inbox, "reject"), code=1)
        run = cli(*suggested(decided, "resume"), "--json", cwd=tmp_path.parent)
        assert (run["answer"], (tmp_path / "ledger").read_text()) == ("Refunded.", "50 ")
        assert "You are welcome." in cli("send", run["id"], "Thanks", "--store", store)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
def test_ctrl_c_leaves_a_run_that_resumes(cli, tmp_path):
    with Loopback(Say(calls=[("refund", {"amount": 0})]), "Refunded.") as server:
        words = ["run", "Refund", "--model", "any", "--base-url", server.url, "--tools", "shop.py"]
        as_in_a_terminal = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
        with subprocess.Popen(
            [*COMMAND, *words], cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
        ) as process:
            eventually((tmp_path / "ledger").exists)
            process.send_signal(signal.SIGINT)
            resume = suggested(process.stderr.read(), "resume")
        assert process.returncode == 130 and "stalled" in cli("runs") and "Stalled runs: 1" in cli("pending")
        [item] = cli(*resume, "--json")["pending"]
        cli("resolve", item["id"], "It went through")
        assert (item["kind"], cli(*resume, "--json")["answer"]) == ("interrupted", "Refunded.")


def test_the_model_is_chosen_aloud_or_not_at_all(cli):
    assert "--model local" in cli("run", "Hi", code=1)
    with Loopback(Raw({"error": {"message": "Out of credit"}}, 402)) as server:
        complaint = cli("run", "Hi", code=1, OPENAI_API_KEY="sk-test-key", OPENAI_BASE_URL=server.url)
    assert (
        "since $OPENAI_API_KEY is set" in complaint and "Out of credit" in complaint and "fsm-agent resume" in complaint
    )


def test_a_secret_in_the_base_url_is_not_stored(cli, tmp_path):
    with Loopback("Hello") as server:
        url = server.url.replace("://", "://me:hunter2@")
        cli("run", "Hi", "--model", "any", "--base-url", url, "--run-id", "r", "--store", "runs.db")
        assert "--base-url" in cli("send", "r", "More", "--store", "runs.db", code=1)
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file())


def test_diagrams_are_printed_saved_and_checked(cli, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(7))
    assert cli("diagram").startswith("digraph") and "flowchart" in cli("diagram", "--mermaid")
    assert cli("run", "Hi", "--agent", "app:agent", "--run-id", "r", "--json")["answer"] == "Hello"
    assert "digraph" in cli("diagram", "r", "--at", 2) and "digraph" in cli("diagram", "--runs")
    assert "scripted" in cli("diagram", "--agent", "app.py:agent", "--architecture")
    cli("diagram", "--agent", "app:agent", "-o", "docs/agent.mmd")
    cli("diagram", "--agent", "app:agent", "--check", "docs/agent.mmd")
    (tmp_path / "app.py").write_text(APP.format(1234))
    assert "stale" in cli("diagram", "--agent", "app:agent", "--check", "docs/agent.mmd", code=1)


@pytest.mark.parametrize(
    ("words", "code", "complaint"),
    [
        ("show r --store typo.db", 1, "no store at"),
        ("runs --store shop.py", 1, "not an fsm-agent store"),
        ("run Hi --model any --tools calculater", 1, "calculator"),
        ("run Hi --agent shop:nothing", 1, "nothing"),
        ("run Hi --agent nowhere:agent", 1, "nowhere"),
        ("import shop.py", 1, "not an exported run"),
        ("prune --older-than 30", 1, "30d"),
        ("fork r", 2, "--at"),
    ],
)
def test_an_error_is_one_line(cli, tmp_path, words, code, complaint):
    assert complaint in cli(*words.split(), code=code) and not (tmp_path / "typo.db").exists()


def test_no_sdk_is_loaded_to_import_the_package_or_list_runs(cli, tmp_path, make):
    make(["Hi"]).run("Go")
    code = """if True:
        import sys
        from fsm_agent.cli.common import group
        group(["runs", "--store", "runs.db"], standalone_mode=False)
        print(*sys.modules)
    """
    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert {"openai", "anthropic", "pydantic", "mcp", "torch", "aiohttp", "graphviz"}.isdisjoint(loaded.split())


def test_a_file_that_imports_a_tool_keeps_its_functions_and_their_output_stays_out_of_the_json(cli, tmp_path):
    (tmp_path / "mix.py").write_text(
        "import os\nfrom fsm_agent.tools import calculator\ndef build():\n    return os.system('echo noise')\n"
    )
    for folder in ("notes", "mail"):
        (tmp_path / folder).mkdir()
    calls = [("build", {}), ("calculator", {"expression": "1 + 1"}), ("search_files_mail", {"query": "x"})]
    with Loopback(Say(calls=calls), "Done") as server:
        tools = ("--tools", "mix.py", "--tools", "notes", "--tools", "mail")
        trace = cli("run", "Go", "--model", "any", "--base-url", server.url, *tools, "--json")["trace"]
    assert [item["content"][:10] for item in trace if item["type"] == "observation"] == ["0", "2", "No passage"]


def test_an_export_is_piped_into_another_store(cli, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(3))
    cli("run", "Go", "--agent", "app:agent", "--run-id", "r")
    text = cli("export", "r", "-o", "-")
    subprocess.run([*COMMAND, "import", "-", "--store", "other.db"], input=text, text=True, cwd=tmp_path, check=True)
    assert cli("show", "r", "--store", "other.db", "--json")["answer"] == "Hello"


def test_deps_are_looked_for_where_they_were_given(cli, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(3))
    (other := tmp_path / "other").mkdir()
    (other / "deps.py").write_text("def make():\n    open('made', 'w').close()\n")
    store = ("--store", tmp_path / "runs.db")
    cli("run", "Go", "--agent", "app:agent", "--run-id", "r", *store)
    cli("send", "r", "More", "--deps", "deps.py:make", *store, cwd=other)
    assert (other / "made").exists()
