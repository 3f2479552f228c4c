"""An MCP tool's result in the form that a model is given."""

import base64
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fsm_agent.errors import ToolError
from fsm_agent.machine.messages import Image, to_json

if TYPE_CHECKING:
    from mcp_types import CallToolResult, ContentBlock


def read_result(result: "CallToolResult") -> str | list[str | Image]:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        texts.append(to_json(result.structured_content))
        parts.append(texts[-1])
    if result.is_error:
        raise ToolError("\n".join(texts) or "The tool failed and gave no reason.")
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _part(block: "ContentBlock") -> str | Image:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[Resource {block.name}: {block.uri}] {block.description or ''}".rstrip()
    if block.type != "resource":
        return _binary(block.data, block.mime_type)
    if hasattr(block.resource, "text"):
        return f"[Resource {block.resource.uri}]\n{block.resource.text}"
    return _binary(block.resource.blob, block.resource.mime_type)


def _binary(data: str, media_type: str | None) -> str | Image:
    try:
        return Image.from_bytes(base64.b64decode(data))
    except ValueError:
        return f"[{media_type or 'Binary'} content of about {len(data) * 3 // 4:,} bytes, which cannot be shown]"


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Servers often send one value twice: as text, and as structured content, bare or under a single key."""
    readings: list[Any] = ["\n".join(texts), texts]
    with suppress(ValueError, RecursionError):
        values = [json.loads(text) for text in texts]
        readings += [values, *values]
    wrapped = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
    return bool(texts) and any(value in readings for value in [structured, *wrapped])
