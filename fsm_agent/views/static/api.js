const TOKEN = new URLSearchParams(location.search).get("token");

/** GET, or POST if there is a body. Resolves to null when the server has nothing new. */
async function api(path, query = {}, body = undefined) {
  const write = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${path}?${new URLSearchParams({ ...query, token: TOKEN })}`, write).catch(() => {
    throw new Error("The viewer does not answer. Is fsm-agent ui still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.status === 204 ? null : response.json();
}

// Ids go in the query, where slashes and dots mean nothing.
const address = (page, query = {}) => `#${page}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;
const runLink = (id) => h("a.id", { href: address("run", { id }) }, id);
