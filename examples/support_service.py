"""The support agent as a web service. Kill it at any moment: it goes on where it was.

    pip install fastapi uvicorn
    uvicorn --app-dir examples support_service:app
    curl -X PUT localhost:8000/tickets/7 --json '{"text": "Refund 180 on order 42."}'
    curl localhost:8000/inbox
    curl -X POST localhost:8000/inbox/ITEM_ID/approve

It has no login. Put /inbox behind your own before anyone else can reach it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from attrs import asdict
from fastapi import Body, FastAPI, Request
from fastapi.responses import JSONResponse
from shop import Shop
from support_agent import agent

from fsm_agent import AgentError, AlreadyDecided, NotFound, Run, RunBusy, UsageError

Text = Annotated[str, Body(embed=True)]
STATUS = {NotFound: 404, RunBusy: 409, AlreadyDecided: 409, UsageError: 400}
shop = Shop()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    catching_up = asyncio.create_task(agent.aresume_all(deps=shop))
    yield
    await catching_up


app = FastAPI(lifespan=lifespan)


@app.exception_handler(AgentError)
def explain(request: Request, error: AgentError) -> JSONResponse:
    return JSONResponse({"error": str(error)}, STATUS.get(type(error), 503))


def shown(run: Run[Any]) -> dict[str, Any]:
    return {"id": run.id, "status": run.status, "answer": run.answer, "pending": [asdict(item) for item in run.pending]}


@app.put("/tickets/{ticket}")
def open_ticket(ticket: str, text: Text) -> dict[str, Any]:
    return shown(agent.run(text, run_id=ticket, deps=shop))


@app.post("/tickets/{ticket}/messages")
def follow_up(ticket: str, text: Text) -> dict[str, Any]:
    return shown(agent.send(ticket, text, deps=shop))


@app.get("/tickets/{ticket}")
def read_ticket(ticket: str) -> dict[str, Any]:
    return shown(agent.store.get(ticket))


@app.get("/inbox")
def inbox() -> list[dict[str, Any]]:
    return [asdict(item) for item in agent.store.pending()]


@app.post("/inbox/{item}/approve")
def approve(item: str) -> dict[str, Any]:
    return shown(agent.resume(agent.store.approve(item).run_id, deps=shop))


@app.post("/inbox/{item}/reject")
def reject(item: str, text: Text) -> dict[str, Any]:
    return shown(agent.resume(agent.store.reject(item, text).run_id, deps=shop))
