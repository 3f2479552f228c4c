const TRACE_WINDOW = 50;

/** The run as thoughts, actions and results. Only the entries around the current step are in the document. */
class TracePane {
  element = h("ol.trace.scroll");
  cards = new Map();
  costs = {};
  from = 0;
  to = 0;

  constructor(go, runLink) {
    Object.assign(this, { go, runLink });
  }

  update(run) {
    const atEnd = this.to === (this.run?.trace.length ?? -1);
    this.run = run;
    this.draw(this.from, atEnd ? Math.min(run.trace.length, this.to + TRACE_WINDOW) : this.to);
  }

  price(costs) {
    this.costs = costs;
    for (const label of this.element.querySelectorAll(".cost")) this.label(label);
  }

  label(element) {
    const cost = this.costs[element.seq];
    return fill(element, cost !== undefined && ` · ${dollars(cost)}`);
  }

  /** Pick out the latest entries as of step `seq`. */
  show(seq, scroll) {
    const { trace } = this.run;
    const at = Math.max(trace.findLastIndex((entry) => entry.seq <= seq), 0);
    this.seq = seq;
    this.latest = trace[at]?.seq;
    if (!this.to || (scroll && (at < this.from || at >= this.to))) this.draw(at - TRACE_WINDOW / 2, at + TRACE_WINDOW / 2);
    this.mark();
    if (scroll && trace.length) reveal(this.element, this.cards.get(at));
  }

  draw(from, to) {
    const total = this.run.trace.length;
    [this.from, this.to] = [Math.max(from, 0), Math.min(to, total)];
    const shown = Array.from({ length: this.to - this.from }, (_, offset) => this.from + offset);
    this.cards = new Map(shown.map((at) => [at, this.cards.get(at) ?? this.card(at)]));
    fill(
      this.element,
      this.from > 0 && more(`${number(this.from)} earlier`, () => this.draw(this.from - TRACE_WINDOW, this.to)),
      [...this.cards.values()],
      this.to < total && more(`${number(total - this.to)} later`, () => this.draw(this.from, this.to + TRACE_WINDOW)),
    );
    this.mark();
  }

  mark() {
    for (const [at, element] of this.cards) {
      const { seq } = this.run.trace[at];
      element.classList.toggle("now", seq === this.latest);
      element.classList.toggle("ahead", seq > this.seq);
    }
  }

  card(at) {
    const { trace, steps } = this.run;
    const [entry, before] = [trace[at], trace[at - 1]];
    const aside = [`step ${entry.seq}`];
    if (before && before.seq !== entry.seq) aside.push(` · ${duration(steps[entry.seq - 1].at - steps[before.seq - 1].at)}`);
    if (entry.call) {
      aside.push(` · ${plural(steps[entry.call - 1].call.tokens, "token")}`, this.label(h("span.cost", { seq: entry.call })));
    }
    const child = entry.child && h("div", {}, "Sub-agent ", this.runLink(entry.child));
    const body = [longText(entry.text), (entry.images ?? []).map(picture), child];
    return Object.assign(card(entry.kind, entry.title, aside, body), { onclick: () => this.go(entry.seq, false) });
  }
}

const more = (label, onclick) => h("li.more", {}, button(label, onclick, ".link"));

/** Unlike scrollIntoView, this leaves the page itself where it is. */
function reveal(pane, element) {
  const top = element.offsetTop - 8;
  const lowest = top + element.offsetHeight + 16 - pane.clientHeight;
  pane.scrollTop = Math.min(top, Math.max(pane.scrollTop, lowest));
}
