"""An MCP server as most are written: the 2025 handshake, with no SDK. It starts at once and lists one tool a page."""

import json
import os
import sys

NAMES = ["pid", "refuse"]

for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params") or {}
    reply = {"error": {"code": -32601, "message": "Not allowed"}}
    if request["method"] == "initialize":
        info = {"name": "old", "version": "1"}
        reply = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    elif request["method"] == "tools/list":
        page = int(params.get("cursor") or 0)
        more = {"nextCursor": str(page + 1)} if page + 1 < len(NAMES) else {}
        reply = {"result": {"tools": [{"name": NAMES[page], "inputSchema": {"type": "object"}}], **more}}
    elif params.get("name") == "pid":
        reply = {"result": {"content": [{"type": "text", "text": str(os.getpid())}]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
