"""An MCP server on the official SDK. It speaks on stdio, or HTTP on the listening socket that it is handed."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import CallToolResult, ToolAnnotations

server = MCPServer("test")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def surroundings(ctx: Context) -> str:
    return f"{os.getcwd()} {dict(os.environ)} {dict(ctx.headers or {})}"


@server.tool()
def echo(result: dict) -> CallToolResult:
    return CallToolResult.model_validate(result)


@server.tool()
def picture(size: int) -> list:
    return ["A picture", Image(data=b"\x89PNG" + bytes(size), format="png")]


@server.tool()
def fail() -> str:
    raise ToolError("Out of stock")


@server.tool()
async def wait() -> None:
    await anyio.sleep_forever()


@server.tool()
def spawn() -> int:
    return subprocess.Popen(["sleep", "60"]).pid


@server.tool()
async def pay(ledger: str, then: str = "return") -> str:
    with Path(ledger).open("a") as file:
        print(os.getpid(), file=file)
    if then == "die":
        os._exit(1)
    if then == "hang":
        time.sleep(60)  # On the event loop, so that the server does not notice its input closing.
    return "paid"


if __name__ == "__main__":
    if sys.argv[1:2] == ["http"]:
        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
    else:
        server.run()
