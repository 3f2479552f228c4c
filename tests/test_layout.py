"""Imports run one way, and the machine does no I/O."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fsm_agent"
# Each part may import only those before it.
LAYERS = "errors options machine prices drawing models toolkit store views runner agent testing worker cli".split()  # noqa: SIM905
PURE = {
    "attrs", "base64", "collections", "copy", "datetime", "functools", "graphlib", "hashlib", "inspect", "json", "math",
    "re", "transitions", "typing",
}  # fmt: skip


def imports(part):
    for file in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/*.py")]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("part", LAYERS)
def test_imports_run_one_way(part):
    allowed = {*LAYERS[: LAYERS.index(part) + 1], *["tools"] * (part == "cli")}
    assert {name[1] for name in imports(part) if name[0] == "fsm_agent"} <= allowed


def test_the_machine_imports_nothing_that_does_io():
    assert {name[0] for name in imports("machine")} <= {"fsm_agent", *PURE}
