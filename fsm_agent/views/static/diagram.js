/** The table, with the path so far and the current step picked out. Without Graphviz, a list of the states. */
class DiagramPane {
  element = h("div.diagram");

  update({ svg, states }) {
    const source = svg ?? JSON.stringify(states);
    if (source === this.source) return;
    this.source = source;
    if (svg) {
      const picture = new DOMParser().parseFromString(svg, "image/svg+xml").documentElement;
      picture.querySelectorAll("title").forEach((title) => title.remove());
      fill(this.element, picture);
    } else {
      const boxes = Object.entries(states).map(([name, id]) => h("span.node", { id }, name));
      const hint = "To see the arrows too, install Graphviz or the extra: pip install 'fsm-agent[render]'";
      fill(this.element, h("div.boxes", {}, boxes), h("p.muted", {}, hint));
    }
  }

  show({ steps, states }, seq) {
    const taken = new Set(["start"]);
    for (const step of steps.slice(0, seq)) taken.add(step.arrow).add(states[step.dest]);
    const { arrow, dest, guard } = steps[seq - 1];
    for (const part of this.element.querySelectorAll(".node, .edge")) {
      part.classList.toggle("taken", taken.has(part.id));
      part.classList.toggle("now", part.id === arrow || part.id === states[dest]);
    }
    // Rows with the same two ends share an arrow, and only one of their guards fired.
    const lines = [...this.element.querySelectorAll(".edge.now text")];
    const fired = lines.find((line) => line.textContent.trim().split(" (")[0] === guard);
    for (const line of lines) line.classList.toggle("idle", Boolean(fired) && line !== fired);
  }
}
