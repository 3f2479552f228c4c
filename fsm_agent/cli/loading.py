"""Finding the user's code: an agent, a factory or a file of tools."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from fsm_agent.agent import Agent, AnyTool
from fsm_agent.errors import AgentError, UsageError
from fsm_agent.toolkit.results import explain
from fsm_agent.toolkit.tool import Tool, ToolSource

READY_MADE = ("calculator", "search", "ask_user")
DATABASES = (".db", ".sqlite", ".sqlite3")


def load_object(reference: str, folder: Path | None = None) -> Any:
    """`module:name` or `file.py:name`, looked for from `folder` or the current one."""
    where, _, name = reference.rpartition(":")
    if not (where and name.isidentifier()):
        raise UsageError(f"{reference!r} is not of the form module:name or file.py:name.")
    module = _module(where, folder or Path.cwd())
    if not hasattr(module, name):
        raise UsageError(f"{where} has nothing named {name!r}.")
    return getattr(module, name)


def load_agent(reference: str, location: str | None = None, folder: Path | None = None) -> Agent[Any]:
    """With `location`, the agent uses that store in place of its own."""
    agent = load_object(reference, folder)
    if not isinstance(agent, Agent):
        raise UsageError(f"{reference} is a {type(agent).__name__}, not an Agent.")
    if location is not None:
        agent.store = location
    return agent


def load_tools(names: Sequence[str], folder: Path) -> list[AnyTool]:
    found: list[AnyTool] = []
    for name in names:
        found += _named(name, folder, {each.name for each in found if isinstance(each, Tool)})
    return found


def _named(name: str, folder: Path, taken: set[str]) -> list[AnyTool]:
    from fsm_agent import tools  # type: ignore[attr-defined]  # In a checkout it lies in tools/.

    path = folder / Path(name).expanduser()
    if name in READY_MADE:
        return [getattr(tools, name)]
    if name.lower().endswith(".py"):
        return _tools_in(_module(name, folder), name)
    if path.is_dir() or path.suffix.lower() in DATABASES:
        make = tools.folder_search if path.is_dir() else tools.sql_database
        made = make(path)
        return [make(path, name=f"{made.name}_{path.resolve().stem}") if made.name in taken else made]
    if ":" in name:
        found = load_object(name, folder)
        return list(found) if isinstance(found, list | tuple) else [found]
    raise UsageError(
        f"There is no tool {name!r}. --tools takes {', '.join(READY_MADE)}, a .py file, module:name, "
        f"a folder of text files or a SQLite file ({', '.join(DATABASES)})."
    )


def _tools_in(module: ModuleType, name: str) -> list[AnyTool]:
    """The module's tools and, unless it marks functions of its own with @tool, all its public ones."""
    public = list({id(value): value for key, value in vars(module).items() if not key.startswith("_")}.values())
    declared: list[Any] = [
        each for each in public if isinstance(each, Tool | ToolSource) and not isinstance(each, type)
    ]
    marked = any(isinstance(each, Tool) and inspect.getmodule(each.function) is module for each in declared)
    plain = [each for each in public if inspect.isfunction(each) and inspect.getmodule(each) is module]
    found = declared if marked else declared + plain
    if not found:
        raise UsageError(f"{name} has no tool and no public function.")
    return found


def _module(name: str, folder: Path) -> ModuleType:
    path = (folder / Path(name).expanduser()).resolve() if name.lower().endswith(".py") else None
    if path and not path.is_file():
        raise UsageError(f"There is no file {path}.")
    sys.path.insert(0, str(path.parent if path else folder))
    try:
        with redirect_stdout(sys.stderr):  # What it prints must not end up in JSON or DOT.
            return _run_file(path) if path else importlib.import_module(name)
    except AgentError:
        raise
    except Exception as error:
        raise UsageError(f"{name} could not be loaded: {located(error)}") from error


def located(error: BaseException) -> str:
    """The error, with the last place in the user's own code that it passed."""
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    return explain(error) + (f" ({own[-1].filename}, line {own[-1].lineno})" if own else "")


def _run_file(path: Path) -> ModuleType:
    """Under a name of its own, since a file called json.py is no reason to replace that module."""
    name = f"_fsm_agent_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
