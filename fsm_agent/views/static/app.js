const POLL_MS = 1000;
const PAGES = new Map([["#run", liveRunPage], ["#inbox", inboxPage]]);

const waiting = h("span.count");
const trouble = h("p.problem.banner", { role: "alert" });
const links = [h("a", { href: "#runs" }, "Runs"), h("a", { href: "#inbox" }, "Inbox", waiting)];
const nav = h("nav", {}, h("b", {}, "fsm-agent"), links);
let page;
let busy = false;
let again = false;

function route() {
  const [name, query] = location.hash.split("?");
  page = (PAGES.get(name) ?? runsPage)(new URLSearchParams(query));
  links.forEach((link, at) => link.classList.toggle("now", (name === "#inbox") === (at === 1)));
  document.title = "fsm-agent";
  fill(document.body, nav, trouble, page.element);
  refresh();
}

/** One request at a time, so that a slow answer never overwrites a newer one. */
async function refresh() {
  again = busy;
  if (busy) return;
  busy = true;
  try {
    await page.refresh();
    const count = await api("waiting");
    fill(waiting, count > 0 && number(count));
    fill(trouble);
  } catch (error) {
    fill(trouble, error.message);
  }
  busy = false;
  if (again) refresh();
}

addEventListener("hashchange", route);
addEventListener("keydown", (event) => page.onKey?.(event));
setInterval(() => document.hidden || busy || refresh(), POLL_MS);
route();
