"""Cutting text into passages, and text and questions into the words that FTS5 compares."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

from attrs import frozen

PASSAGE_CHARS = 1_000
MAX_TERMS = 200
TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
HAN = "\u3400-\u9fff\U00020000-\U000323af"
UNSPACED = f"{HAN}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc\uac00-\ud7a3"
"""Han, Thai, Lao, Myanmar, Khmer, kana and Hangul, in which spaces do not mark where a word ends."""
INVISIBLE = re.compile("[\u00ad\u200c\u200d\u2060\ufe00-\ufe0f\ufeff]")
HEADING = re.compile(r"#{1,6} +(.*)")
PIECE = re.compile("|".join(f".{{1,{PASSAGE_CHARS}}}{end}" for end in ("$", "(?:[.!?] |[。！？])", r"\s", "")))
"""A whole line if it fits, else up to the last sentence or word that does."""
COMMON_WORDS = (
    "a about an and are as at be by can did do does for from has have how i in is it me my of on or our s should "
    "that the their there this to was we were what when where which who why will with you your"
)
STOP_WORDS = frozenset(COMMON_WORDS.split())


@frozen
class Passage:
    line: int
    heading: str
    text: str


def passages(text: str) -> Iterator[Passage]:
    """Cut before a heading, at a blank line once half full, and wherever the next piece would not fit."""
    start, heading, held, fenced = 1, "", "", False
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        fenced ^= line.startswith(("```", "~~~"))
        title = None if fenced else HEADING.match(line)
        for piece in PIECE.findall(line) or [""]:
            full = len(held) + len(piece) > PASSAGE_CHARS or (not piece and len(held) > PASSAGE_CHARS / 2)
            if held and (title or full):
                yield Passage(start, heading, held.rstrip())
                held = ""
            if held or piece.strip():
                start = start if held else number
                held += piece
        heading = title[1][:200] if title else heading
        held += "\n" if held else ""
    if held:
        yield Passage(start, heading, held.rstrip())


def indexed(text: str) -> str:
    """Each character of an unspaced script becomes a word, so that a phrase finds any run of them."""
    return re.sub(f"[{UNSPACED}]", r" \g<0> ", _folded(text))


def match_any(question: str) -> str:
    """An FTS5 query for any word of the question. Only quoted words get in, so no text is syntax."""
    letters = "".join(char if unicodedata.category(char)[0] in "LNM" else " " for char in _folded(question))
    words = re.sub(f"[{UNSPACED}]", " ", letters).split()
    terms = [word for word in words if word not in STOP_WORDS]
    for run in re.findall(f"[{UNSPACED}]+", letters):
        terms += [" ".join(pair) for pair in pairwise(run)] or [run]
        terms += re.findall(f"[{HAN}]", run)
    return " OR ".join(f'"{term}"' for term in list(dict.fromkeys(terms or words))[:MAX_TERMS])


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", INVISIBLE.sub("", text)).casefold()
