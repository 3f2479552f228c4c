"""The viewer's routes. They read the store and record decisions; none drives a run."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from fsm_agent.errors import AgentError, AlreadyDecided, NotFound, UsageError
from fsm_agent.machine.messages import to_json, valid_text
from fsm_agent.machine.reading import read_json
from fsm_agent.machine.state import Status
from fsm_agent.store.store import Store
from fsm_agent.views.page import app_page
from fsm_agent.views.page_data import Json, cost_data, listed, pending_data, run_data
from fsm_agent.views.web_gate import Gate

PAGE_SIZE = 50
HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "same-origin", "X-Content-Type-Options": "nosniff"}
STATUS_CODES: dict[type, int] = {NotFound: 404, AlreadyDecided: 409, UsageError: 400}

Fields = Mapping[str, str]


def _runs(store: Store, query: Fields) -> Json:
    if not (page := query.get("page", "1")).isdecimal() or len(page) > 9:
        raise UsageError("The page must be a whole number.")
    status = cast(Status | None, query.get("status") or None)
    runs = store.runs(
        status=status, search=query.get("search"), limit=PAGE_SIZE + 1, offset=(int(page) - 1) * PAGE_SIZE
    )
    return {"runs": [listed(run) for run in runs[:PAGE_SIZE]], "more": len(runs) > PAGE_SIZE}


def _run(store: Store, query: Fields) -> Json | None:
    """None if the page already has this version, which is told without reading the steps."""
    run = store.peek(query.get("id", ""))
    related = {"sub-agent": store.runs(parent=run.id), "fork": store.runs(forked_from=run.id)}
    relatives = [{"role": role, "id": other.id} for role, others in related.items() for other in reversed(others)]
    version = str(hash((run.created_at, run.seq, run.active, len(relatives), *(item.id for item in run.pending))))
    if version == query.get("version"):
        return None
    return run_data(run, relatives) | {"version": version, "pending": [pending_data(item) for item in run.pending]}


def _costs(store: Store, query: Fields) -> Json:
    return cost_data(store.get(query.get("id", "")))


def _pending(store: Store, query: Fields) -> Json:
    items = store.pending()
    return {"items": [pending_data(item) for item in items[:PAGE_SIZE]], "total": len(items)}


def _waiting(store: Store, query: Fields) -> int:
    return len(store.pending())


def _decide(store: Store, body: Fields) -> None:
    match body:
        case {"id": item, "verdict": "approve", "text": text}:
            store.approve(item, _json_object(text, "The arguments"))
        case {"id": item, "verdict": "approve"}:
            store.approve(item)
        case {"id": item, "verdict": "reject"}:
            store.reject(item, body.get("text", ""))
        case {"id": item, "verdict": "resolve", "text": text}:
            store.resolve(item, text)
        case _:
            raise UsageError("A decision needs an id and a verdict: approve, reject, or resolve with a text.")


def _cancel(store: Store, body: Fields) -> None:
    store.cancel(body.get("id", ""))


def _json_object(text: str, what: str) -> Json:
    try:
        value = read_json(text)
    except ValueError as error:
        raise UsageError(f"{what} must be JSON: {error}") from None
    if not isinstance(value, dict):
        raise UsageError(f"{what} must be a JSON object.")
    return value


async def _fields(request: Request) -> Fields:
    if request.method != "POST":
        return request.query_params
    body = _json_object((await request.body()).decode(errors="replace"), "The request")
    if not all(isinstance(value, str) for value in body.values()):
        raise UsageError("Each field of the request must be a string.")
    return body


def _failed(request: Request, error: Exception) -> Response:
    return Response(valid_text(str(error)), STATUS_CODES.get(type(error), 500), HEADERS, "text/plain")


def create_app(store: Store, token: str) -> Starlette:
    page = app_page()

    def home(request: Request) -> Response:
        policy = f"{page.policy}; frame-ancestors 'none'"
        return HTMLResponse(page.html, headers=HEADERS | {"Content-Security-Policy": policy})

    def api(method: str, name: str, answer: Callable[[Store, Fields], Any]) -> Route:
        async def endpoint(request: Request) -> Response:
            if (result := await run_in_threadpool(answer, store, await _fields(request))) is None:
                return Response(None, 204, HEADERS)
            return Response(to_json(result), 200, HEADERS, "application/json")

        return Route(f"/api/{name}", endpoint, methods=[method])

    routes = [
        Route("/", home),
        api("GET", "runs", _runs),
        api("GET", "run", _run),
        api("GET", "costs", _costs),
        api("GET", "pending", _pending),
        api("GET", "waiting", _waiting),
        api("POST", "decide", _decide),
        api("POST", "cancel", _cancel),
    ]
    return Starlette(routes=routes, middleware=[Middleware(Gate, token)], exception_handlers={AgentError: _failed})
