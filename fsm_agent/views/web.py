"""Serves the viewer on this machine's loopback address."""

import os
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress

from fsm_agent.errors import AgentError, needs_extra
from fsm_agent.store.store import Store

with needs_extra("ui", "The viewer"):
    import uvicorn

    from fsm_agent.views.web_app import create_app

HOST = "127.0.0.1"


class Viewer:
    """It listens as soon as it is made, and answers while `run` does."""

    def __init__(self, store: Store, port: int = 0) -> None:
        try:
            self._socket = socket.create_server((HOST, port))
        except OSError as error:
            why = os.strerror(error.errno or 0)
            raise AgentError(
                f"The viewer cannot use port {port}: {why}. Name another, or 0 for any free one."
            ) from error
        token = secrets.token_urlsafe(24)
        self.address = f"http://{HOST}:{self._socket.getsockname()[1]}/?token={token}"
        # An access log would hold the token.
        config = uvicorn.Config(create_app(store, token), log_config=None, access_log=False, ws="none", lifespan="off")
        self._server = uvicorn.Server(config)

    def run(self) -> None:
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True


def serve(store: Store, port: int, announce: Callable[[str], None]) -> None:
    """Serve until interrupted. `announce` gets the address, whose token lets a browser in. Port 0 is any free one."""
    viewer = Viewer(store, port)
    announce(viewer.address)
    with suppress(KeyboardInterrupt):
        viewer.run()
