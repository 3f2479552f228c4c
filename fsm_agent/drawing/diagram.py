"""A diagram, and the files that it can become."""

import hashlib
import os
import re
from functools import cached_property
from pathlib import Path

from attrs import frozen

from fsm_agent.drawing.dot import to_dot
from fsm_agent.drawing.graph import Graph
from fsm_agent.drawing.mermaid import to_mermaid
from fsm_agent.drawing.render import render
from fsm_agent.errors import MissingExtra, UsageError

TEXTS = (".dot", ".gv", ".mmd", ".mermaid", ".md")
PICTURES = (".svg", ".png", ".pdf")
PNG_DPI = 144


@frozen(slots=False, repr=False)
class Diagram:
    """DOT and Mermaid need nothing installed. Pictures need Graphviz, or the extra `render`."""

    graph: Graph

    @cached_property
    def dot(self) -> str:
        return to_dot(self.graph)

    @cached_property
    def mermaid(self) -> str:
        return to_mermaid(self.graph)

    @cached_property
    def svg(self) -> str:
        return self._picture(".svg").decode()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the diagram in the format that the suffix names. In a Markdown file, only its own block is replaced."""
        path = Path(path)
        suffix = _suffix(path)
        content = self._picture(suffix) if suffix in PICTURES else self._text(suffix)
        if suffix == ".md" and path.is_file() and (page := path.read_bytes()).strip():
            drawn = self._block_in(page)
            content = page[: drawn.start()] + content + page[drawn.end() :] if drawn else page + b"\n\n" + content
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def is_current(self, path: str | os.PathLike[str]) -> bool:
        """Whether the file was saved from this same diagram, by any version of Graphviz. It renders nothing."""
        path = Path(path)
        suffix = _suffix(path)
        if not path.is_file():
            return False
        content = path.read_bytes()
        if suffix == ".md":
            content = drawn[0] if (drawn := self._block_in(content)) else b""
        return self._mark in content if suffix in PICTURES else content.replace(b"\r\n", b"\n") == self._text(suffix)

    @property
    def _label(self) -> str:
        return f"<!-- fsm-agent: {self.graph.title} -->"

    def _block_in(self, page: bytes) -> re.Match[bytes] | None:
        return re.search(re.escape(self._label.encode()) + rb"\s+```mermaid.*?\n```\r?\n?", page, re.DOTALL)

    @property
    def _mark(self) -> bytes:
        return f"fsm-agent diagram {hashlib.sha256(self.dot.encode()).hexdigest()[:32]}".encode()

    def _picture(self, suffix: str) -> bytes:
        return render(to_dot(self.graph, PNG_DPI) if suffix == ".png" else self.dot, suffix[1:], self._mark)

    def _text(self, suffix: str) -> bytes:
        if suffix in (".dot", ".gv"):
            return self.dot.encode()
        return (f"{self._label}\n```mermaid\n{self.mermaid}```\n" if suffix == ".md" else self.mermaid).encode()

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.svg}
        except MissingExtra:
            return {"text/markdown": self._text(".md").decode()}  # JupyterLab draws Mermaid itself.

    def __repr__(self) -> str:
        boxes = sum(node.shape != "dot" for node in self.graph.nodes)
        return f"<Diagram of the {self.graph.title}: {boxes} boxes, {len(self.graph.links)} arrows>"


def _suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in TEXTS + PICTURES:
        raise UsageError(
            f"Cannot tell a diagram's format from {path.name!r}. Use one of {', '.join(TEXTS + PICTURES)}."
        )
    return suffix
