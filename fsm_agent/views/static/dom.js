// The page is these scripts joined into one module: see page.py.

const FOLD_AT = 1200;

/** Build an element. Strings become text nodes, so stored text can never become markup. */
function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  if (classes.length) element.classList.add(...classes);
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

const button = (label, onclick, classes = "") => h(`button${classes}`, { type: "button", onclick }, label);
const badge = (status) => h(`span.badge.${status}`, {}, status);
const number = new Intl.NumberFormat("en-US").format;
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const moment = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" }).format;

function duration(ms) {
  if (ms < 1000) return `${Math.max(Math.round(ms), 0)} ms`;
  if (ms < 60e3) return `${(ms / 1e3).toFixed(1)} s`;
  return ms < 3600e3 ? `${(ms / 60e3).toFixed(1)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

function dollars(cost) {
  if (cost === null) return "cost unknown";
  return cost > 0 && cost < 0.01 ? `$${cost.toPrecision(2)}` : `$${cost.toFixed(2)}`;
}

/** Long text is cut until asked for, since a result may be megabytes. */
function longText(text) {
  const block = h("div.text", { dir: "auto" }, text.slice(0, FOLD_AT));
  if (text.length > FOLD_AT) {
    block.append("… ", button(`Show all ${number(text.length)} characters`, () => fill(block, text), ".link"));
  }
  return text && block;
}

/** A remote image is named and not fetched: the request would tell its host who is reading the run. */
function picture(url) {
  if (url.startsWith("data:image/")) return h("img", { src: url, alt: "An image in the run" });
  return h("div.text.muted", {}, `Image, not loaded: ${url}`);
}

function card(kind, title, aside, ...body) {
  return h(`li.card.${kind}`, {}, h("div.head", {}, h("b", {}, title), h("span.muted", {}, aside)), body);
}
