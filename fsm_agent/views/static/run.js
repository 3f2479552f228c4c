/** One run, step by step. `runLink` shows another run's id, and `onStep` hears of each move that the reader makes. */
class RunPage {
  summary = h("div.summary");
  cost = h("span");
  actions = h("div.actions");
  slider = h("input", { type: "range", min: 1, ariaLabel: "Step", oninput: () => this.go(this.slider.valueAsNumber) });
  position = h("output.position");
  transition = h("div.transition", { ariaLive: "polite" });
  diagram = new DiagramPane();
  context = new ContextPane();

  constructor({ runLink, seq = Infinity, onStep = () => {} }) {
    Object.assign(this, { runLink, seq, onStep });
    this.trace = new TracePane((to, scroll) => this.go(to, scroll), runLink);
    const arrow = (label, ariaLabel, by) => Object.assign(button(label, () => this.go(this.seq + by)), { ariaLabel });
    this.element = h(
      "main.run",
      {},
      this.summary,
      this.actions,
      h("div.controls", {}, arrow("←", "Previous step", -1), arrow("→", "Next step", 1), this.slider, this.position),
      h(
        "div.panes",
        {},
        h("section", {}, h("h2", {}, "Trace"), this.trace.element),
        h("section.middle", {}, this.transition, this.diagram.element),
        h("section", {}, this.context.title, this.context.element),
      ),
    );
  }

  /** A reader at the last step follows a live run. One who has gone back stays there. */
  update(run) {
    const before = this.run?.steps.length;
    for (const step of run.steps) Object.assign(step, run.moves[step.move]);
    this.run = run;
    this.slider.max = run.steps.length;
    document.title = `${run.id} · fsm-agent`;
    this.summarise(run);
    this.diagram.update(run);
    this.trace.update(run);
    const follow = this.seq === before && run.steps.length > before;
    this.show(follow ? Infinity : this.seq, follow || !before);
  }

  price({ total, steps }) {
    fill(this.cost, dollars(total));
    this.trace.price(steps);
  }

  go(seq, scroll = true) {
    this.show(seq, scroll);
    this.onStep(this.seq);
  }

  onKey(event) {
    const to = { ArrowLeft: this.seq - 1, ArrowRight: this.seq + 1, Home: 1, End: Infinity }[event.key];
    if (to === undefined || !this.run || event.altKey || event.metaKey || event.ctrlKey) return;
    if (event.target.matches("textarea, input:not([type=range])")) return;
    event.preventDefault();
    this.go(to);
  }

  show(seq, scroll) {
    const { run } = this;
    this.seq = this.slider.value = Math.min(Math.max(seq, 1), run.steps.length);
    const step = run.steps[this.seq - 1];
    fill(this.position, `Step ${number(this.seq)} of ${number(run.steps.length)}`);
    fill(
      this.transition,
      h("h2", {}, `${this.seq === 1 ? "Start" : step.source} → `, h("span.state", {}, step.dest)),
      h("div", {}, step.guard && h("code.guard", {}, step.guard), " ", step.meaning),
      h("div.muted", {}, [moment(step.at), step.call?.model, `${plural(step.tokens, "token")} so far`].filter(Boolean).join(" · ")),
    );
    this.diagram.show(run, this.seq);
    this.context.show(run, this.seq);
    this.trace.show(this.seq, scroll);
  }

  summarise(run) {
    const facts = [
      run.note,
      run.models.join(", "),
      duration(run.steps.at(-1).at - run.steps[0].at),
      `${number(run.input_tokens)} tokens in, ${number(run.output_tokens)} out`,
    ];
    const relatives = run.relatives.map(({ role, id }) => h("span", {}, `${role} `, this.runLink(id)));
    fill(
      this.summary,
      h("h1", { dir: "auto" }, run.task.slice(0, 300)),
      h("div.facts", {}, badge(run.status), h("code", {}, run.id), facts.map((fact) => fact && h("span", {}, fact)), this.cost, relatives),
      run.error && h("p.problem", {}, run.error),
    );
  }
}
