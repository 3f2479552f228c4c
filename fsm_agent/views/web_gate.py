"""Lets in only the person who has the printed address."""

import secrets

from attrs import frozen
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

LOOPBACK_NAMES = ("127.0.0.1", "localhost")


@frozen
class Gate:
    """The token travels in each request's address. A cookie would also go to every other server on this host."""

    app: ASGIApp
    token: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = self._objection(Request(scope))
        await (PlainTextResponse(objection, 403) if objection else self.app)(scope, receive, send)

    def _objection(self, request: Request) -> str | None:
        host = request.headers.get("host", "")
        # A site can point its own name at this machine. Any port will do, for the sake of SSH tunnels.
        if host.partition(":")[0] not in LOOPBACK_NAMES:
            return f"The viewer answers only as {' or '.join(LOOPBACK_NAMES)}."
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), self.token.encode()):
            return "Open the address that fsm-agent ui printed, with its token. Each start makes a new one."
        if request.method not in ("GET", "HEAD") and request.headers.get("origin") != f"http://{host}":
            return "Only the viewer's own page may make changes."
        return None
