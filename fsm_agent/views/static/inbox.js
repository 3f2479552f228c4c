const KINDS = {
  approval: { title: "Approve a call to", approve: "Approve", edit: true },
  interrupted: { title: "Outcome unknown:", approve: "Run it again", resolve: "Give its result" },
  question: { title: "A question from", resolve: "Answer" },
};

/** Pending items. A card is built once and never redrawn, so what someone is typing in it stays. */
class Inbox {
  element = h("ul.inbox");
  cards = new Map();

  update(items) {
    const open = new Set(items.map((item) => item.id));
    for (const [id, pending] of this.cards) {
      if (open.has(id)) continue;
      pending.withdraw();
      this.cards.delete(id);
    }
    for (const item of items.filter(({ id }) => !this.cards.has(id))) {
      this.cards.set(item.id, new PendingCard(item));
      this.element.append(this.cards.get(item.id).element);
    }
  }
}

class PendingCard {
  problem = h("p.problem", { role: "alert" });
  form = h("div");
  forms = new Map();

  constructor(item) {
    this.item = item;
    const kind = KINDS[item.kind];
    // The second click of a double click would land on the card that moves up into this one's place.
    const approve = (click) => click.detail < 2 && this.decide("approve");
    this.approve = kind.approve && button(kind.approve, approve, ".primary");
    this.controls = h(
      "fieldset",
      {},
      h(
        "div.buttons",
        {},
        this.approve,
        kind.edit && button("Edit", () => this.ask("approve", "Arguments, as JSON", "Approve with these arguments", item.arguments)),
        kind.resolve && button(kind.resolve, () => this.ask("resolve", "What the run should be told", "Send"), kind.approve ? "" : ".primary"),
        button("Reject", () => this.ask("reject", "Reason, for the model", "Send rejection")),
        cancelButton(item.run_id, this.problem),
      ),
      this.form,
    );
    const body = [longText(item.reason), item.arguments !== "{}" && h("pre", {}, item.arguments), this.controls, this.problem];
    this.element = card("wait", `${kind.title} ${item.tool}`, runLink(item.run_id), body);
  }

  ask(verdict, label, send, value = "") {
    if (!this.forms.has(verdict)) {
      const field = h("textarea", { rows: Math.min(value.split("\n").length + 1, 12), spellcheck: false }, value);
      const buttons = [button(send, () => this.decide(verdict, field.value), ".primary"), button("Close", () => this.open())];
      this.forms.set(verdict, h("div", {}, h("label", {}, label, field), h("div.buttons", {}, buttons)));
    }
    this.open(this.forms.get(verdict));
  }

  open(form) {
    fill(this.form, form);
    // Beside an open form, it would approve the arguments as they were before the edit.
    if (this.approve) this.approve.disabled = Boolean(form);
    form?.querySelector("textarea").focus();
  }

  /** Arguments travel as text both ways: JavaScript would round a large integer. */
  async decide(verdict, text) {
    this.controls.disabled = true;
    try {
      await api("decide", {}, { id: this.item.id, verdict, text });
      this.element.remove();
      refresh();
    } catch (error) {
      fill(this.problem, error.message);
      this.controls.disabled = false;
    }
  }

  withdraw() {
    const field = this.form.querySelector("textarea");
    if (!field || field.value === field.defaultValue) return this.element.remove();
    fill(this.problem, "This was decided or cancelled elsewhere. ", button("Dismiss", () => this.element.remove(), ".link"));
  }
}

function cancelButton(id, problem) {
  const cancel = () => api("cancel", {}, { id }).then(refresh, (error) => fill(problem, error.message));
  return button("Cancel run", () => confirm(`Cancel the run ${id}?`) && cancel(), ".danger");
}
