import sqlite3
from contextlib import closing

from fsm_agent import Agent
from fsm_agent.testing import ScriptedModel, call
from fsm_agent.tools import ask_user, calculator, folder_search, sql_database


def observations(run):
    return [entry["content"] for entry in run.trace if entry["type"] == "observation"]


def test_an_agent_uses_the_tools_and_reads_their_errors(tmp_path):
    (tmp_path / "tax.md").write_text("The tax is 20%.")
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.executescript("CREATE TABLE orders (total); INSERT INTO orders VALUES (400), (600)")
    script = [
        [call("search_files", query="What is the tax?"), call("sql", query="SELECT sum(total) AS total FROM orders")],
        call("calculator", expression="20% of 1,000"),
        call("calculator", expression="20% of 1000"),
        "200",
    ]
    tools = [calculator, folder_search(tmp_path), sql_database(tmp_path / "shop.db")]
    *found, refusal, result = observations(Agent(ScriptedModel(script), tools=tools, store=":memory:").run("Tax due?"))
    assert sorted(found) == ['["total"]\n[1000]', "[tax.md, line 1]\nThe tax is 20%."]
    assert "The comma in 1,000 is ambiguous" in refusal
    assert result == "200"


def test_ask_user_pauses_until_a_person_answers():
    model = ScriptedModel([call("ask_user", question="Which size?"), "Large it is."])
    agent = Agent(model, tools=[ask_user], store=":memory:")
    run = agent.run("Order a shirt")
    assert run.status == "paused"
    agent.store.resolve(run.pending[0].id, "Large")
    assert observations(agent.resume(run.id)) == ["Large"]
