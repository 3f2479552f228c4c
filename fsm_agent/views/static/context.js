const CONTEXT_WINDOW = 16;

/** The instructions and messages of the request that a step sent, or else of the next one. */
class ContextPane {
  title = h("h2");
  element = h("ol.context.scroll");

  show(run, seq) {
    const { setup, view, asked } = run.steps[seq - 1];
    const [transcript, length, prompt] = view;
    const messages = run.transcripts[transcript].slice(0, length).map((at) => run.messages[at]);
    if (prompt) messages.push({ kind: "task", role: "user", text: prompt, calls: [], images: [] });
    const count = h("span.muted", {}, plural(messages.length, "message"));
    fill(this.title, asked ? "What the model saw" : "What the model would see", count);

    const key = [setup, ...view].join();
    if (key === this.key) return;
    this.key = key;
    this.draw(run.setups[setup], messages, CONTEXT_WINDOW);
    this.element.scrollTop = this.element.scrollHeight;
  }

  draw(setup, messages, most) {
    const hidden = Math.max(messages.length - most, 0);
    const tools = setup.tools.map(({ name, text }) => h("details", {}, h("summary", {}, name), longText(text)));
    fill(
      this.element,
      card("note", "instructions", "", longText(setup.system)),
      tools.length > 0 && card("note", "tools", "", tools),
      hidden > 0 && more(`${number(hidden)} earlier`, () => this.draw(setup, messages, most * 4)),
      messages.slice(hidden).map(({ kind, role, text, calls, images }) => {
        const written = calls.map((call) => h("div.call", {}, longText(call)));
        return card(kind, role, "", longText(text), written, images.map(picture));
      }),
    );
  }
}
