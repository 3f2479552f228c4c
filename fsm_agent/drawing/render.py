"""Turns DOT into a picture that carries a mark of what it was made from."""

import re
import shutil
import struct
import threading
import zlib

from fsm_agent.errors import AgentError, needs_extra

_ONE_AT_A_TIME = threading.Lock()  # The Graphviz library keeps global state.


def render(dot: str, kind: str, mark: bytes) -> bytes:
    """`kind` is svg, png or pdf. `mark` appears in the result byte for byte, and no viewer shows it."""
    picture = _with_program(dot, kind) if shutil.which("dot") else _with_wheel(dot, kind)
    if kind == "svg":
        return picture + b"<!-- %b -->\n" % mark
    if kind == "png":
        return _with_comment(picture, mark)
    # Spaces keep the PDF's byte offsets right.
    undated = re.sub(rb"/CreationDate \([^)]*\)", lambda date: b" " * len(date[0]), picture)
    return undated + b"%% %b\n" % mark


def _with_program(dot: str, kind: str) -> bytes:
    import graphviz

    try:
        return bytes(graphviz.pipe("dot", kind, dot.encode(), quiet=True))
    except (graphviz.CalledProcessError, graphviz.ExecutableNotFound, OSError) as error:
        raise AgentError(f"Graphviz could not draw the diagram as {kind}: {error}") from error


def _with_wheel(dot: str, kind: str) -> bytes:
    with needs_extra("render", f"Without Graphviz's dot on PATH, drawing a diagram as {kind}"):
        import pygraphviz

    try:
        with _ONE_AT_A_TIME:
            return bytes(pygraphviz.AGraph(string=dot).draw(format=kind, prog="dot"))
    except (ValueError, OSError) as error:
        raise AgentError(f"Graphviz could not draw the diagram as {kind}: {error}") from error


def _with_comment(png: bytes, comment: bytes) -> bytes:
    header = 33  # The signature and the IHDR chunk, which must come first.
    chunk = b"tEXtComment\0" + comment
    return (
        png[:header] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[header:]
    )
