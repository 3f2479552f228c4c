const page = new RunPage({ runLink: (id) => h("code", {}, id) });
document.body.append(page.element);
page.update(JSON.parse(document.querySelector("script[type='application/json']").textContent));
addEventListener("keydown", (event) => page.onKey(event));
