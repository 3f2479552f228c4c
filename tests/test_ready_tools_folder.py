import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from fsm_agent.errors import ToolError, UsageError
from fsm_agent.tools import folder_search

FILES = {
    "policy/refunds.md": "# Shop\n\nWelcome.\n\n## Refunds\n\nA refund is paid within 14 days of the return.\n",
    "shipping.TXT": "The parcel is shipped in two days. What is the cost? It is what it is.",
    "japan.md": "東京の人口は約1400万人です。猫が好きです。",
    "korea.md": "서울은 한국의 수도입니다.",
    "india.md": "दिल्ली भारत की राजधानी है",
    "menu.txt": "Café in der Straße, ﬁne cof\u00adfee",
    "code.py": "refund = 'python'",
    ".hidden/notes.md": "refund",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_text(text, "utf-8")
    return tmp_path / "docs"


def files_in(result):
    return re.findall(r"^\[(.+), line \d+\]$", result, re.MULTILINE)


def test_a_question_finds_the_passage_with_its_file_and_line(folder):
    tool = folder_search(folder)
    assert (tool.name, tool.spec.idempotent) == ("search_files", True)
    assert tool("What is the time for refunding?").startswith(
        "[policy/refunds.md, line 5]\n## Refunds\n\nA refund is paid within 14 days of the return."
    )
    assert files_in(tool("days until a parcel ships")) == ["shipping.TXT", "policy/refunds.md"]
    assert "No passage matches (files searched: 6)" in tool("python")


@pytest.mark.parametrize(
    ("query", "file"),
    {
        "東京の人口は何人ですか？": "japan.md",
        "猫": "japan.md",
        "１４００": "japan.md",
        "서울": "korea.md",
        "भारत": "india.md",
        "CAFE": "menu.txt",
        "strasse": "menu.txt",
        "fine": "menu.txt",
        "coffee": "menu.txt",
        "menu": "menu.txt",
        "what is it": "shipping.TXT",
    }.items(),
)
def test_words_are_found_in_any_script_and_spelling(folder, query, file):
    assert files_in(folder_search(folder)(query))[0] == file


def test_no_query_is_read_as_syntax(folder):
    tool, rng = folder_search(folder), random.Random(1)
    pieces = [*"\"'*^:(){}-+,\\\0\ud800\u0301 ", "AND", "OR", "NOT", "NEAR(", "title:", "😀"]
    for _ in range(200):
        assert "shipping.TXT" in tool("".join(rng.choices(pieces, k=8)) + " parcel")
    with pytest.raises(ToolError, match="needs a word"):
        tool("?*")


def test_changed_new_and_deleted_files_are_seen(folder):
    tool = folder_search(folder)
    assert files_in(tool("parcel")) == ["shipping.TXT"]
    (folder / "shipping.TXT").unlink()
    (folder / "menu.txt").write_text("parcel")
    (folder / "new.md").write_text("A new parcel")
    assert sorted(files_in(tool("parcel"))) == ["menu.txt", "new.md"]
    assert files_in(tool("coffee")) == []


def test_links_and_pipes_are_not_read(folder, tmp_path):
    (tmp_path / "outside.md").write_text("password")
    (folder / "link.md").symlink_to(tmp_path / "outside.md")
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe.txt")
    assert files_in(folder_search(folder)("password")) == []


@pytest.mark.parametrize("filler", ["word ", "word\n", "A sentence. ", "para\n\n", "字"])
def test_a_long_file_gives_a_short_passage(tmp_path, filler):
    (tmp_path / "long.txt").write_text(f"{filler * 3000} needle {filler * 3000}", "utf-8")
    result = folder_search(tmp_path)("needle")
    assert "needle" in result
    assert len(result) < 1100


def test_files_that_cannot_be_read_are_named(tmp_path):
    (tmp_path / "old.txt").write_text("needle café", "cp1252")
    (tmp_path / "huge.txt").write_text("x" * 5_000_001)
    result = folder_search(tmp_path)("needle")
    assert "old.txt was not searched: it is not utf-8 text" in result
    assert "huge.txt was not searched" in result and "files searched: 0" in result
    assert files_in(folder_search(tmp_path, encoding="windows-1252")("café")) == ["old.txt"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_that_another_system_saved_gives_the_same_result(tmp_path, encoding, newline):
    text = "Menu\n# Café\nA needle.\n"
    (tmp_path / "note.md").write_text(text, "utf-8")
    clean = folder_search(tmp_path)("needle")
    (tmp_path / "note.md").write_text(text, encoding, newline=newline)
    assert folder_search(tmp_path)("needle") == clean == "[note.md, line 2]\n# Café\nA needle."


def test_many_threads_share_one_index(folder):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(folder_search(folder), ["refund"] * 40))) == 1


def test_wrong_set_up_is_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match="no folder"):
        folder_search(tmp_path / "missing")
    with pytest.raises(UsageError, match="nknown encoding"):
        folder_search(tmp_path, encoding="klingon")
    for number in range(11):
        with open(tmp_path / f"{number}.txt", "w") as file:
            file.truncate(5_000_000)
    with pytest.raises(UsageError, match="over the limit"):
        folder_search(tmp_path)
