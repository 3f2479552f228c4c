"""Search over a folder of text and Markdown files, on an FTS5 index in memory."""

import os
import sqlite3
import stat
import threading
import weakref
from pathlib import Path

import webencodings
from attrs import frozen

from fsm_agent.errors import ToolError, UsageError
from fsm_agent.machine.messages import valid_text
from fsm_agent.options import check_counts
from fsm_agent.toolkit.tool import Tool, tool

from ._passages import TOKENIZER, indexed, match_any, passages

SUFFIXES = (".txt", ".md", ".markdown")
MAX_FILES = 10_000
MAX_FILE_BYTES = 5_000_000
MAX_FOLDER_BYTES = 50_000_000
MAX_QUERY_CHARS = 2_000
MAX_WARNINGS = 5


def folder_search(
    path: str | os.PathLike[str],
    *,
    max_results: int = 5,
    encoding: str = "utf-8",
    name: str = "search_files",
    description: str | None = None,
) -> Tool[[str], str]:
    """Make a tool that searches the text and Markdown files under a folder.

    Args:
        path: The folder. Hidden files and links under it are left out.
        max_results: Passages in one result.
        encoding: That of the files with no byte order mark, by its name on the web, such as windows-1252.
        name: The tool's name.
        description: Tells the model what the files are about.
    """
    check_counts(max_results=max_results)
    folder = Path(path).expanduser().resolve()
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder} to search.")
    try:
        webencodings.decode(b"", encoding)
        _files(folder)
    except (LookupError, ToolError) as error:
        raise UsageError(f"Cannot search {folder}: {error}") from None
    index = _Index(folder, encoding)

    def search_files(query: str) -> str:
        """Search the user's documents. Returns the passages that match best, each with its file and line.

        Args:
            query: Keywords or a question.
        """
        terms = match_any(query) if len(query) <= MAX_QUERY_CHARS else ""
        if not terms:
            raise ToolError(f"The query needs a word to look for, and at most {MAX_QUERY_CHARS:,} characters.")
        return index.search(terms, max_results)

    return tool(search_files, name=name, description=description, idempotent=True)


@frozen
class _Stamp:
    """Differs whenever a file's text may."""

    size: int
    inode: int
    modified: int
    changed: int


@frozen
class _Entry:
    stamp: _Stamp
    rows: range
    warning: str


def _files(folder: Path) -> dict[Path, _Stamp]:
    found: dict[Path, _Stamp] = {}
    total = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            if name.startswith(".") or not name.lower().endswith(SUFFIXES):
                continue
            try:
                info = (file := Path(parent, name)).lstat()
            except OSError:
                continue
            if stat.S_ISREG(info.st_mode):
                found[file] = _Stamp(info.st_size, info.st_ino, info.st_mtime_ns, info.st_ctime_ns)
                total += info.st_size if info.st_size <= MAX_FILE_BYTES else 0
            if len(found) > MAX_FILES or total > MAX_FOLDER_BYTES:
                raise ToolError(f"The folder is over the limit of {MAX_FILES:,} files or {MAX_FOLDER_BYTES:,} bytes.")
    return found


class _Index:
    """Brought up to date before each search, by reading only the files that changed."""

    def __init__(self, folder: Path, encoding: str) -> None:
        self._folder = folder
        self._encoding = encoding
        self._entries: dict[Path, _Entry] = {}
        self._next_row = 1
        self._lock = threading.Lock()
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        # Not at exit, when a search may still be running on another thread.
        weakref.finalize(self, self._db.close).atexit = False
        self._db.execute(
            f'CREATE VIRTUAL TABLE passages USING fts5(title, words, shown UNINDEXED, tokenize="{TOKENIZER}")'
        )

    def search(self, terms: str, limit: int) -> str:
        with self._lock:
            self._refresh()
            query = "SELECT shown FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT ?"
            hits = [shown for (shown,) in self._db.execute(query, (terms, limit))]
            warnings = [entry.warning for entry in self._entries.values() if entry.warning]
            nothing = f"No passage matches (files searched: {len(self._entries) - len(warnings)}). Try other words."
        if len(warnings) > MAX_WARNINGS:
            warnings[MAX_WARNINGS:] = [f"Note: {len(warnings) - MAX_WARNINGS} more files were not searched."]
        return "\n\n".join((hits or [nothing]) + warnings)

    def _refresh(self) -> None:
        if not self._folder.is_dir():
            raise ToolError("The folder of documents no longer exists.")
        files = _files(self._folder)
        with self._db:
            for file in [file for file, entry in self._entries.items() if files.get(file) != entry.stamp]:
                rows = self._entries.pop(file).rows
                self._db.execute("DELETE FROM passages WHERE rowid >= ? AND rowid < ?", (rows.start, rows.stop))
        for file in sorted(files.keys() - self._entries.keys()):
            self._entries[file] = self._add(file, files[file])

    def _add(self, file: Path, stamp: _Stamp) -> _Entry:
        name = valid_text(file.relative_to(self._folder).as_posix())
        text, problem = self._read(file, stamp)
        stem = name.rpartition(".")[0]
        rows = [
            (row, indexed(f"{stem} {part.heading}"), indexed(part.text), f"[{name}, line {part.line}]\n{part.text}")
            for row, part in enumerate(passages(text), self._next_row)
        ]
        first, self._next_row = self._next_row, self._next_row + len(rows)
        with self._db:
            self._db.executemany("INSERT INTO passages (rowid, title, words, shown) VALUES (?, ?, ?, ?)", rows)
        return _Entry(stamp, range(first, self._next_row), problem and f"Note: {name} {problem}.")

    def _read(self, file: Path, stamp: _Stamp) -> tuple[str, str]:
        """The text, and what kept it from being read."""
        if stamp.size > MAX_FILE_BYTES:
            return "", f"was not searched: it is over {MAX_FILE_BYTES:,} bytes"
        try:
            return valid_text(webencodings.decode(file.read_bytes(), self._encoding, "strict")[0]), ""
        except UnicodeError:
            return "", f"was not searched: it is not {self._encoding} text. Save it as UTF-8"
        except OSError as error:
            return "", f"could not be read ({type(error).__name__})"
