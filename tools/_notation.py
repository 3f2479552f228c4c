"""Arithmetic as people and models type it, rewritten as a Python expression."""

import re
import unicodedata

from fsm_agent.errors import ToolError

NUMBER = r"(?<![\w.])(?:\d[\d_]*+\.?\d*+|\.\d++)(?:e[+-]?\d+)?"
SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
SYMBOLS = str.maketrans(
    dict.fromkeys("×·⋅∗✕", "*")
    | dict.fromkeys("÷∕⁄", "/")
    | dict.fromkeys("−–", "-")
    | dict.fromkeys("$€£¥`", "")
    | {"^": "**", "π": "pi"}
)
SUPERSCRIPTS = re.compile("⁻?[⁰¹²³⁴-⁹]+")
FRACTIONS = re.compile(r"(?:(?<![\d.])(\d+) ?)?([¼-¾⅐-⅞])")
GROUPED = re.compile(r"(?<![\w.])\d{1,3}(?P<groups>(?:,\d{2,3}){0,20},\d{3})(?!\d)(?P<decimals>\.\d)?")
PAIR = re.compile(r"\b(?:pow|comb|perm|gcd|lcm|hypot|atan2|fmod)\(\d+,[1-9]\d*\)")
ARGUMENTS = re.compile(r"\w ?\(|\[")
JUXTAPOSED = re.compile(rf"(?:(?>{NUMBER})|\)) ?(?=\(|(?:pi|tau|e)\b|[a-z]\w+\()")
REWRITES = [
    (r"^= ?| ?= ?\??$", ""),
    (r"\b(?:math|numpy|np)\.", ""),
    (r"(?<![\w.])0+(?=\d)", ""),
    (r"(?<=[\d)]) x (?=[\w(.-])|(?<=[\d)])(?<!\b0)x(?=[\d(])", " * "),
    (r"\bmod\b(?!\()", " % "),
    (rf"({NUMBER}) ?% ?of\b", r"percent(\1) *"),
    (rf"({NUMBER})(?: ?%(?= ?(?:$|[*/),\]]|[+-] {NUMBER} ?%))|%(?= ?[+-] ))", r"percent(\1)"),
    (rf"({NUMBER})!(?![!=])", r"factorial(\1)"),
    (rf"({NUMBER}) ?(?:°|deg(?:rees?)?\b)", r"radians(\1)"),
    *((rf"({NUMBER}) ?{word}\b", rf"(\1 * 10**{zeros})") for word, zeros in SCALES.items()),
    (rf"√ ?({NUMBER}|pi\b)", r" sqrt(\1)"),
    (r"√", " sqrt"),
]


def as_python(expression: str) -> str:
    """Rewrite what has one reading, and refuse what has two."""
    # Both come first because NFKC would turn 2² into 22 and 1½ into 11/2.
    text = SUPERSCRIPTS.sub(r"^(\g<0>)", expression)
    text = FRACTIONS.sub(lambda found: f"({found[1] or 0} + {found[2]})", text)
    text = _without_separators(_spaced(unicodedata.normalize("NFKC", text).lower().translate(SYMBOLS)))
    if re.search(r"\b\d{4}-\d\d-\d\d\b", text):
        raise ToolError("Dates cannot be calculated with. If it is a subtraction, put spaces around each minus.")
    if re.search(rf"/ ?{NUMBER} ?% ?of\b", text):
        raise ToolError("A percentage after a division is ambiguous. Write 100 / (50% of 10) or (100 / 50%) * 10.")
    for pattern, replacement in REWRITES:
        text = _spaced(re.sub(pattern, replacement, text))
    if re.search(r"\d%[+-]|\d % ?[+-] ", text):
        raise ToolError("The % could be a percentage or a remainder. Write 10 / 100 for one, 10 % (-3) for the other.")
    return JUXTAPOSED.sub(_product, text)


def _spaced(text: str) -> str:
    return " ".join(text.split())


def _without_separators(text: str) -> str:
    for found in GROUPED.finditer(PAIR.sub("f()", text)):
        only_thousands = found["groups"].count(",") > 1 or found["decimals"]
        if not only_thousands or ARGUMENTS.search(text):
            raise ToolError(
                f"The comma in {found[0]} is ambiguous. Write numbers without thousands separators "
                f"({found[0].replace(',', '')}), decimals with a point, and a space after a comma between arguments."
            )
    return text if ARGUMENTS.search(text) else GROUPED.sub(lambda found: found[0].replace(",", ""), text)


def _product(found: re.Match[str]) -> str:
    if "/" in found.string[: found.start()]:
        raise ToolError("A product with no * after a division is ambiguous. Write 6 / (2 * 3) or 6 / 2 * 3.")
    return f"{found[0]} * "
