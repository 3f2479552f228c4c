"""Checks a core install with no extras: it runs, it ships its files, and a missing extra names itself."""

from importlib.resources import files

from fsm_agent import MCP, Agent, MissingExtra, Store
from fsm_agent.testing import ScriptedModel, call
from fsm_agent.tools import calculator
from fsm_agent.views.page import export_html

script = [call("calculator", expression="6 * 7"), lambda request: request.messages[-1].content]
run = Agent(ScriptedModel(script), tools=[calculator], store=":memory:").run("What is 6 * 7?")
assert run.answer == "42" and "<html" in export_html(run)
assert "site-packages" in str(files("fsm_agent")) and (files("fsm_agent") / "py.typed").is_file()

for extra, use in {
    "local": lambda: Agent("local", store=":memory:").run("Go"),
    "anthropic": lambda: Agent("anthropic:any", base_url="http://127.0.0.1:9", store=":memory:").run("Go"),
    "mcp": lambda: Agent(ScriptedModel([]), tools=[MCP(["python"])], store=":memory:").run("Go"),
    "postgres": lambda: Store("postgresql://127.0.0.1:9/none"),
}.items():
    try:
        use()
    except MissingExtra as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"The extra {extra} was not missed.")
print("The installed package works.")
