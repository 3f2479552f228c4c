// Each page has an `element`, and a `refresh` that the app calls once a second.

const STATUSES = ["running", "paused", "done", "cancelled"];

function runsPage(query) {
  let page = Math.max(parseInt(query.get("page")) || 1, 1);
  let drawn;
  const turnTo = (to) => {
    page = to;
    history.replaceState(null, "", address("runs", { search: search.value, status: status.value, page: page > 1 && page }));
    refresh();
  };
  const placeholder = "Search ids and tasks";
  const search = h("input", { type: "search", placeholder, ariaLabel: "Search", value: query.get("search") ?? "", oninput: () => turnTo(1) });
  const options = STATUSES.map((value) => h("option", { value, selected: value === query.get("status") }, value));
  const status = h("select", { ariaLabel: "Status", onchange: () => turnTo(1) }, h("option", { value: "" }, "any status"), options);
  const [newer, older] = [button("Newer", () => turnTo(page - 1)), button("Older", () => turnTo(page + 1))];
  const [rows, place] = [h("tbody"), h("span.muted")];
  const heads = ["Run", "Status", "Task", "Steps", "Tokens", "Updated"].map((name) => h("th", {}, name));
  const row = (run) => {
    const outcome = [badge(run.status), run.note && h("div.muted", {}, run.note)];
    const task = h("div.line", { dir: "auto" }, run.task);
    const cells = [[runLink(run.id), run.origin && h("div.line.muted", {}, run.origin)], outcome, task, number(run.seq), number(run.tokens), moment(run.updated)];
    return h("tr", {}, cells.map((cell) => h("td", {}, cell)));
  };
  return {
    element: h(
      "main.narrow",
      {},
      h("div.filters", {}, search, status),
      h("table", {}, h("thead", {}, h("tr", {}, heads)), rows),
      h("div.buttons", {}, newer, older, place),
    ),
    async refresh() {
      const found = await api("runs", { search: search.value, status: status.value, page });
      [newer.disabled, older.disabled] = [page === 1, !found.more];
      fill(place, found.runs.length ? `Page ${page}` : search.value || status.value ? "No run matches." : "No runs here yet.");
      if (drawn !== (drawn = JSON.stringify(found))) fill(rows, found.runs.map(row));
    },
  };
}

function inboxPage() {
  const inbox = new Inbox();
  const hint = h("p.muted");
  return {
    element: h("main.narrow", {}, h("h1", {}, "Inbox"), hint, inbox.element),
    async refresh() {
      const { items, total } = await api("pending");
      inbox.update(items);
      const part = total > items.length && `These are the oldest ${items.length} of ${number(total)}. `;
      fill(hint, total ? part : "Nothing waits for a decision. ", "A decided run goes on when it is resumed, by your code, fsm-agent resume or fsm-agent worker.");
    },
  };
}

function liveRunPage(query) {
  const id = query.get("id") ?? "";
  let noting;
  // Browsers limit how often the address may change, and a held arrow key is faster than that.
  const onStep = (step) => {
    clearTimeout(noting);
    noting = setTimeout(() => view.element.isConnected && history.replaceState(null, "", address("run", { id, step })), 200);
  };
  const view = new RunPage({ runLink, onStep, seq: parseInt(query.get("step")) || Infinity });
  const inbox = new Inbox();
  const [hint, problem] = [h("span.muted"), h("p.problem", { role: "alert" })];
  const bar = h("div.buttons", {}, cancelButton(id, problem), hint);
  fill(view.actions, inbox.element, bar, problem);
  view.element.hidden = true;
  let version = "";
  return {
    element: view.element,
    onKey: (event) => view.onKey(event),
    async refresh() {
      const run = await api("run", { id, version });
      if (!run) return;
      if (view.run && view.run.steps[0].at !== run.steps[0].at) return route(); // Another run has taken this id.
      ({ version } = run);
      view.element.hidden = false;
      inbox.update(run.pending);
      bar.hidden = run.pending.length > 0 || !["running", "paused"].includes(run.status);
      fill(hint, run.status === "paused" && "No decision is open. The run goes on when it is resumed.");
      view.update(run);
      await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
      view.price(await api("costs", { id }));
    },
  };
}
