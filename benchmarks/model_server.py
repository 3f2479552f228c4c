"""A scripted server for all three APIs that costs almost nothing, so that timings show the client.

The model's name is the script: `s50-c4-w20` makes 50 replies of 4 calls each and waits 20 ms before each.
A final `-text` uses the text protocol, and `-sub` calls a sub-agent.
The tool must start its result with `#N#`, where N is its `key`.
Run as a program, it prints its port and serves until its input closes. As `mcp`, it is an MCP server with that tool.
"""

import asyncio
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from loopback import _WRITERS as WRITERS
from loopback import APIS, Say, sse

SCRIPT = re.compile(rb'"model":"(s(\d+)-c(\d+)-w(\d+)(-text|-sub)?)"')
FILLER = "The quick brown fox jumps over the lazy dog. " * 30_000


def result(key: int, size: int = 1_000) -> str:
    return f"#{key}#{FILLER[:size]}"


@cache
def response(api: str, stream: bool, model: str, key: int, steps: int, width: int, kind: bytes | None) -> bytes:
    say, calls = Say("I need another record."), []
    if key > steps:
        say = Say(f"FINAL ANSWER: #{steps}#")
    elif kind == b"-text":
        say = Say(f'Thought: {say.text}\nAction: lookup\nAction Input: {{"key": {key}}}')
    else:
        arguments = [{"task": f"Part {key}.{n}"} if kind else {"key": key, "part": n} for n in range(width)]
        calls = [(f"call_{key}_{n}", "lookup", json.dumps(each)) for n, each in enumerate(arguments)]
    whole, events = WRITERS[api](say, calls, model)
    body = (sse(*events).body if stream else json.dumps(whole)).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head, re.I)[1]))
            model, steps, width, wait, kind = SCRIPT.search(body).groups()
            end = body.rfind(b"#")
            last = body[body.rfind(b"#", 0, end) + 1 : end]
            key = 1 + (int(last) if last.isdigit() else 0)
            api = next(api for path, api in APIS.items() if path.encode() in head)
            await asyncio.sleep(int(wait) / 1000)
            stream = b'"stream":true' in body[:300]
            writer.write(response(api, stream, model.decode(), key, int(steps), int(width), kind))
    writer.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096, limit=1 << 24)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


@contextmanager
def running() -> Iterator[str]:
    """The server's URL."""
    with subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


async def lookup(key: int, part: int = 0) -> str:
    """Look a record up."""
    return result(key)


if __name__ == "__main__" and sys.argv[1:] == ["mcp"]:
    from mcp.server.mcpserver import MCPServer

    app = MCPServer("records", log_level="ERROR")
    app.tool(structured_output=False)(lookup)
    app.run()
elif __name__ == "__main__":
    asyncio.run(main())
