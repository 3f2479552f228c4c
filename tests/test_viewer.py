"""The viewer and the exported page, in a real Chromium."""

import base64
import shutil
import sys
import threading
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright
from test_viewer_server import serving

from fsm_agent import Agent, AskModel, AskUser, Image, Limits, Machine, OutcomeUnknown, Store, ToolError, Usage, tool
from fsm_agent.machine.facts import Reply
from fsm_agent.testing import ScriptedModel, call
from fsm_agent.views.page import export_html

ATTACK = "</script><script>window.hit=1</script><img src=x onerror='window.hit=1'><!--"
BIG = 2**63 + 1
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@tool(idempotent=True)
def echo(text: str) -> str:
    if text == "bad":
        raise ToolError("It broke.")
    return text


@tool(approval=True)
def pay(account: int, amount: int) -> str:
    return f"Paid {amount} to {account}"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("There is no chromium on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "runs.db")


@pytest.fixture
def address(store):
    with serving(store) as address:
        yield address


@pytest.fixture
def page(browser, address):
    """Each test also shows that no script fails, the policy blocks nothing, and no request goes elsewhere."""
    page, faults = browser.new_page(viewport={"width": 1440, "height": 900}), []
    own = (address.partition("?")[0], "file:", "data:")
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    page.close()
    assert not faults


@pytest.fixture
def visit(page, address):
    return lambda run, step="": page.goto(f"{address}#run?id={quote(run.id, safe='')}&step={step}")


@pytest.fixture(params=["served", "exported"])
def show(request, visit, page, tmp_path):
    def exported(run):
        (tmp_path / "run.html").write_text(export_html(run), encoding="utf-8")
        page.goto((tmp_path / "run.html").as_uri())

    return visit if request.param == "served" else exported


def agent_of(store, *script, tools=(echo, pay), **options):
    return Agent(ScriptedModel(script), tools=tools, store=store, **options)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_the_keys_and_the_slider_walk_a_run(page, show, store):
    run = agent_of(store, ["Let me try.", call("echo", text="bad")], call("echo", text="fine"), "All done").run("Go")
    show(run)
    expect(page.locator(".position")).to_have_text(f"Step {run.seq} of {run.seq}")
    expect(page.locator(".guard")).to_have_text("completed")
    expect(page.locator(".edge.now text:not(.idle)")).to_have_text("completed")
    for kind, text in {"thought": "Let me try.", "error": "It broke.", "observation": "fine", "answer": "All"}.items():
        expect(page.locator(f".trace .{kind}")).to_contain_text(text)

    page.keyboard.press("Home")
    for step in run.steps[1:]:
        page.keyboard.press("ArrowRight")
        expect(page.locator(".node.now")).to_have_text(step.dest)
        expect(page.locator(".edge.now")).to_have_id(f"{step.source}_{step.dest}")
    page.get_by_role("slider").fill("4")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".transition h2")).to_have_text("Think → Act")
    expect(page.get_by_text("What the model saw")).to_contain_text("1 message")
    expect(page.locator(".trace .answer")).to_contain_class("ahead")


def test_stored_text_is_shown_as_text(page, show, store):
    machine = Machine.react().with_state(ATTACK, lambda run: ATTACK).reroute("Act", to=ATTACK)
    machine = machine.with_transition(ATTACK, "CheckStop")
    run = agent_of(store, call("echo", text=ATTACK), ATTACK, machine=machine, instructions=ATTACK).run(
        ATTACK, run_id=ATTACK
    )
    show(run)
    for place in ("h1", ".facts code", ".trace .task", ".trace .observation", ".trace .answer", "#state10", ".context"):
        expect(page.locator(place)).to_contain_text(ATTACK)
    assert page.evaluate("window.hit") is None
    expect(page.locator("img")).to_have_count(0)


def test_what_the_model_saw_is_each_request_across_compactions(page, visit, store):
    def plan(run):
        return AskModel("Any plan?")

    machine = Machine.react().with_state("Plan", plan).with_transition("Plan", "Think")
    machine = machine.with_transition("Observe", "Plan", when=lambda run, limits: not run.notes)
    model = ScriptedModel(["A plan", *(call("echo", text=f"{n}x" * 300) for n in range(7)), "Forced"])
    limits = Limits(context_tokens=1_500, max_iterations=7)
    run = Agent(model, tools=[echo], store=store, limits=limits, machine=machine).run("Go")
    assert {"Compact", "ForceAnswer"} <= {step.dest for step in run.steps}
    asking = [s for s in run.steps if s.source in ("Think", "ForceAnswer", "Plan") and s.fact and s.dest != s.source]
    visit(run)
    expect(page.locator(".position")).to_be_visible()
    for step, request in zip(asking, model.requests, strict=True):
        page.get_by_role("slider").fill(str(step.seq))
        expect(page.get_by_text("What the model saw")).to_be_visible()
        shown = page.locator(".context .card:not(.note) > .text").all_text_contents()
        assert shown == [message.content for message in request.messages if message.content]


def test_cost_is_shown_when_known_and_never_guessed(page, visit, store):
    visit(agent_of(store, "Hi").run("Unpriced"))
    expect(page.locator(".facts")).to_contain_text("cost unknown")
    run = agent_of(store, Reply("Hi", usage=Usage(1_000_000, 0), model="gpt-4o", provider="openai")).run("Priced")
    visit(run)
    expect(page.locator(".facts")).to_contain_text(f"1,000,000 tokens in, 0 out${run.cost:.2f}")
    expect(page.locator(".trace .cost")).to_have_text(f" · ${run.cost:.2f}")


def test_stored_images_show_and_remote_ones_are_not_fetched(page, visit, store):
    remote = "http://images.invalid/cat.png"
    visit(agent_of(store, "A cat").run(["What is it?", Image.from_bytes(base64.b64decode(PIXEL)), Image(remote)]))
    expect(page.locator(".trace img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator(".trace")).to_contain_text(f"not loaded: {remote}")


def test_a_long_run_and_a_long_result_show_in_parts(page, visit, store):
    script = [call("echo", text=str(n)) for n in range(80)]
    run = agent_of(store, *script, call("echo", text="x" * 5_000 + "END"), "Done", limits=Limits(100)).run("First")
    visit(run)
    page.locator(".trace .observation").get_by_role("button", name="Show all 5,003 characters").click()
    expect(page.locator(".trace .observation").last).to_contain_text("END")
    expect(page.locator(".trace .task")).to_have_count(0)
    page.keyboard.press("Home")
    expect(page.locator(".trace .task")).to_be_in_viewport()


def test_runs_can_be_searched_filtered_and_paged(page, address, store):
    agent_of(store, call("pay", account=1, amount=2)).run("Pay the 100% bill", run_id="a/../b?c#d %2F+é")
    agent = Agent(ScriptedModel(lambda request: "Hi"), store=store)
    for number in range(51):
        agent.run(f"Greeting {number}")
    page.goto(address)
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    press(page, "Older")
    expect(rows).to_have_count(2)
    page.get_by_label("Search").fill("greeting 5")
    expect(rows).to_contain_text(["Greeting 50", "Greeting 5"])
    page.get_by_label("Status").select_option("paused")
    expect(page.get_by_text("No run matches.")).to_be_visible()
    page.get_by_label("Search").fill("")
    expect(rows).to_have_count(1)
    rows.get_by_role("link").click()
    expect(page.locator("h1")).to_have_text("Pay the 100% bill")


def test_a_missing_run_is_named(page, address):
    page.goto(f"{address}#run?id=gone")
    expect(page.locator(".banner")).to_contain_text("There is no run 'gone'")


def test_forks_and_sub_agents_are_linked_both_ways(page, visit, store):
    helper = Agent(ScriptedModel(["Found"])).as_tool("research", "Look it up.")
    agent = agent_of(store, call("research", task="Child task"), "Done", tools=[helper])
    run = agent.run("Parent task", run_id="parent")
    fork = agent.fork(run.id, at=2)
    visit(run)
    page.locator(".trace a").click()
    expect(page.locator("h1")).to_have_text("Child task")
    page.get_by_role("link", name="parent").click()
    page.get_by_role("link", name=fork.id).click()
    expect(page.locator(".facts")).to_contain_text("forked at step 2 of parent")


def test_a_live_run_is_followed(page, visit, store):
    started, release = threading.Event(), threading.Event()

    def wait() -> str:
        started.set()
        return str(release.wait(30))

    agent = agent_of(store, call("wait"), "Finished", tools=[wait])
    driver = threading.Thread(target=agent.run, args=["Go"], kwargs={"run_id": "live"})
    driver.start()
    try:
        assert started.wait(30)
        visit(store.get("live"))
        expect(page.locator(".node.now")).to_have_text("Act")
    finally:
        release.set()
        driver.join()
    expect(page.locator(".node.now")).to_have_text("Done")
    expect(page.locator(".trace .answer")).to_contain_text("Finished")


def test_a_call_is_approved_on_its_runs_page(page, visit, store):
    agent = agent_of(store, call("pay", account=BIG, amount=5), "Paid")
    visit(run := agent.run("Pay"))
    expect(page.locator(".inbox pre")).to_contain_text(str(BIG))
    press(page, "Approve")
    expect(page.get_by_text("No decision is open.")).to_be_visible()
    assert store.get(run.id).seq == run.seq
    agent.resume(run.id)
    expect(page.locator(".trace .observation")).to_contain_text(f"Paid 5 to {BIG}")


def test_an_edit_survives_updates_and_slips_and_keeps_large_integers(page, address, store):
    agent = agent_of(store, call("pay", account=BIG, amount=500), "Paid")
    run = agent.run("Pay")
    page.goto(f"{address}#inbox")
    press(page, "Edit")
    field = page.get_by_label("Arguments")
    edited = field.input_value().replace("500", "7")
    for slip, complaint in (("{", "must be JSON"), ("null", "JSON object"), ('{"account": 1}', "amount")):
        field.fill(slip)
        press(page, "Approve with these arguments")
        expect(page.locator(".inbox .problem")).to_contain_text(complaint)
    field.fill(edited)
    agent_of(store, call("pay", account=2, amount=2)).run("Another")
    expect(page.locator(".inbox .card")).to_have_count(2)
    expect(field).to_be_focused()
    press(page, "Approve with these arguments")
    expect(page.locator(".inbox .card")).to_have_count(1)
    assert {"type": "observation", "content": f"Paid 7 to {BIG}"} in agent.resume(run.id).trace


def test_a_rejection_reaches_the_model(page, address, store):
    agent = agent_of(store, call("pay", account=1, amount=5), "Sorry")
    run = agent.run("Pay")
    page.goto(f"{address}#inbox")
    press(page, "Reject")
    page.get_by_label("Reason").fill("Too much")
    press(page, "Send rejection")
    expect(page.get_by_text("Nothing waits")).to_be_visible()
    assert "Too much" in agent.resume(run.id).trace[1]["content"]


def test_an_interrupted_call_is_resolved(page, address, store):
    def ship() -> str:
        raise OutcomeUnknown("The line dropped.")

    agent = agent_of(store, call("ship"), call("ship"), "Shipped", tools=[ship])
    run = agent.run("Ship")
    page.goto(f"{address}#inbox")
    press(page, "Give its result")
    page.get_by_role("textbox").fill("Parcel 9")
    press(page, "Send")
    expect(page.get_by_text("Nothing waits")).to_be_visible()
    assert "Parcel 9" in agent.resume(run.id).trace[-2]["content"]


def test_a_question_is_answered(page, address, store):
    machine = Machine.react().with_state("Ask", lambda run: AskUser("Which colour?"))
    machine = machine.reroute("CheckStop", "completed", to="Ask").with_transition("Ask", "Done")
    agent = agent_of(store, "Painted", machine=machine)
    run = agent.run("Paint")
    page.goto(f"{address}#inbox")
    expect(page.locator(".inbox")).to_contain_text("Which colour?")
    press(page, "Answer")
    page.get_by_role("textbox").fill("Green")
    press(page, "Send")
    expect(page.get_by_text("Nothing waits")).to_be_visible()
    assert agent.resume(run.id).notes == {"Ask": "Green"}


def test_a_run_is_cancelled(page, visit, store):
    visit(run := agent_of(store, call("pay", account=1, amount=5)).run("Pay"))
    press(page, "Cancel run")
    expect(page.locator(".badge")).to_have_text("cancelled")
    expect(page.locator(".edge.now")).to_have_id("Paused_Done")
    assert store.get(run.id).status == "cancelled"


def test_typing_stays_when_someone_else_decides(page, visit, store):
    visit(run := agent_of(store, call("pay", account=1, amount=5)).run("Pay"))
    press(page, "Reject")
    page.keyboard.type("My reasons")
    page.keyboard.press("Home")
    store.approve(run.pending[0].id)
    expect(page.locator(".inbox")).to_contain_text("elsewhere")
    expect(page.get_by_label("Reason")).to_have_value("My reasons")
    expect(page.locator(".node.now")).to_have_text("Paused")


def test_it_works_without_graphviz(page, visit, store, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    visit(agent_of(store, "Hi", limits=Limits(max_iterations=987)).run("Go"), step=2)  # A table not yet drawn.
    expect(page.locator(".boxes .now")).to_have_text("Think")
    expect(page.locator(".diagram")).to_contain_text("fsm-agent[render]")
