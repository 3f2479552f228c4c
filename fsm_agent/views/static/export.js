const page = new RunPage({ runLink: (id) => h("code", {}, id) });
document.body.append(page.element);
const data = JSON.parse(document.querySelector("script[type='application/json']").textContent);
page.update(data.run);
page.price(data.costs);
addEventListener("keydown", (event) => page.onKey(event));
