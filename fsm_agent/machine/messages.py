"""The one form of a conversation, whichever provider holds it."""

import base64
import json
import re
from typing import Any, Literal, Self

from attrs import field, frozen

from fsm_agent.errors import UsageError

CHARS_PER_TOKEN = 4
IMAGE_TOKENS = 1_500
MESSAGE_TOKENS = 4
MAX_IMAGE_BYTES = 20_000_000
IMAGE_TYPES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}


def count_tokens(text: str) -> int:
    """Estimate tokens. Bytes are counted, so that scripts with a token a character are not missed."""
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return -(-size // CHARS_PER_TOKEN)


def valid_text(text: str) -> str:
    """Spell out NULs and lone surrogates, which databases and APIs refuse."""
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    return text.replace("\0", "\\x00")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@frozen
class Usage:
    """Tokens spent. `input_tokens` includes those read from and written to a prompt cache."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return self._plus(other, 1)

    def __sub__(self, other: "Usage") -> "Usage":
        return self._plus(other, -1)

    def _plus(self, other: "Usage", sign: int) -> "Usage":
        return Usage(
            self.input_tokens + sign * other.input_tokens,
            self.output_tokens + sign * other.output_tokens,
            self.cache_read_tokens + sign * other.cache_read_tokens,
            self.cache_write_tokens + sign * other.cache_write_tokens,
        )


@frozen
class Image:
    """A picture in a task or a tool's result: an http(s) URL for the provider to fetch, or a `data:` URL."""

    url: str = field(repr=lambda url: repr(url[:60]))

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.url, str) and re.match(r"https?://|data:image/[\w.+-]+;base64,", self.url)):
            raise UsageError("Image takes an http(s) or data: URL. For a file use Image.from_bytes(path.read_bytes()).")

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Wrap the contents of a PNG, JPEG, GIF or WebP file."""
        if len(data) > MAX_IMAGE_BYTES:
            raise UsageError(f"The image has {len(data):,} bytes; the limit is {MAX_IMAGE_BYTES:,}.")
        for media_type, magic in IMAGE_TYPES.items():
            if magic.match(data):
                return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}")
        raise UsageError("The image is not a PNG, JPEG, GIF or WebP file.")


@frozen
class ToolCall:
    """A call as the model wrote it. `arguments` is text, which need not be valid JSON."""

    id: str
    name: str
    arguments: str


@frozen
class Opaque:
    """What a provider wants back with its reply, such as signed reasoning. Only the adapter `owner` reads `data`."""

    owner: str
    data: Any = field(repr=False)


@frozen
class Message:
    """One message of the transcript. The instructions are not among them."""

    role: Literal["user", "assistant", "tool"]
    content: str
    images: tuple[Image, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    opaque: Opaque | None = None
    call_id: str = ""
    failed: bool = False
    result_id: int = 0
    """For a tool's result, the step that holds all of it."""

    @property
    def tokens(self) -> int:
        """An estimate of the room that the message takes in a request."""
        tokens = MESSAGE_TOKENS + count_tokens(self.content) + IMAGE_TOKENS * len(self.images)
        for call in self.calls:
            tokens += MESSAGE_TOKENS + count_tokens(call.name) + count_tokens(call.arguments)
        return tokens

    def __repr__(self) -> str:
        calls = "".join(f", {call.name}({call.arguments})" for call in self.calls)
        return f"Message({self.role!r}, {self.content!r}{calls})"


def to_json(value: Any, *, sort_keys: bool = False) -> str:
    """Compact JSON that always encodes as UTF-8: a lone surrogate becomes its JSON escape."""
    text = (_SORTED if sort_keys else _PLAIN).encode(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


_PLAIN = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_SORTED = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True)
