"""Operations on numbers that are exact where they can be, and whose cost is known before they run."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

from fsm_agent.errors import ToolError

Number = Fraction | float
"""A fraction is exact. A float has been through an operation that rounds."""

MAX_DIGITS = 4_000
TOO_LARGE = 10**MAX_DIGITS
MAX_MODULUS = 10**300
NOISE = 1e-15
"""The relative error that a few roundings leave in a float."""


def check_digits(digits: float) -> None:
    if digits > MAX_DIGITS:
        raise ToolError(f"The number is too large: the limit is {MAX_DIGITS:,} digits. Work with its logarithm.")


def settled(value: int | Number) -> Number:
    """Keep a result within the limits, and drop the noise that would make `floor(log(1000, 10))` two."""
    if isinstance(value, float):
        if not math.isfinite(value):
            raise OverflowError
        return float(round(value)) if math.isclose(value, round(value), rel_tol=NOISE) else value
    exact = Fraction(value)
    if abs(exact) >= TOO_LARGE:
        check_digits(math.inf)
    return exact if exact.denominator < TOO_LARGE else float(exact)


def add(left: Number, right: Number) -> Number:
    total = left + right
    return 0.0 if isinstance(total, float) and abs(total) < NOISE * math.fabs(left) else total


def power(base: Number, exponent: Number, modulus: int | None = None) -> int | Number:
    if modulus is not None:
        if not all(-MAX_MODULUS < number < MAX_MODULUS for number in (exponent, modulus)):
            raise ToolError("The exponent and the modulus of pow are too large: the limit is 300 digits.")
        return pow(operator.index(base), operator.index(exponent), modulus)  # type: ignore[arg-type]
    if base < 0 and exponent % 1:
        raise ToolError("A negative number to a fractional power is not a real number. For a cube root use cbrt.")
    if base == 0 and exponent < 0:
        raise ZeroDivisionError
    if not (isinstance(base, float) or isinstance(exponent, float) or exponent % 1):
        size = max(abs(base.numerator), base.denominator)
        if size == 1 or abs(exponent) <= MAX_DIGITS / math.log10(size):
            return Fraction(base) ** int(exponent)
        if base.denominator == 1 and exponent > 0:
            check_digits(math.inf)
    result = math.pow(base, exponent)
    if base and not result:
        raise ToolError("The result is too close to zero to show. Work with its logarithm.")
    return result


def shift_left(number: int, places: int) -> int:
    check_digits(places // 4)
    return number << places


def _perm(n: int, k: int | None = None) -> int:
    k = n if k is None else k
    if 0 < k <= n:
        check_digits(k)
        check_digits(k * (math.log10(n) - math.log10(math.e)))
    return math.perm(n, k)


def _comb(n: int, k: int) -> int:
    if (fewer := min(k, n - k)) > 0:
        check_digits(fewer // 4)
        check_digits(fewer * math.log10(n // fewer))
    return math.comb(n, k)


def _round(number: Number, ndigits: int = 0) -> Fraction:
    """Halves go away from zero, as at school."""
    check_digits(abs(operator.index(ndigits)))
    scale = Fraction(10) ** ndigits
    exact = Fraction(f"{number:.15g}") if isinstance(number, float) else number
    size = math.floor(abs(exact) * scale + Fraction(1, 2)) / scale
    return -size if number < 0 else size


def _wave(function: Callable[[float], float], angle: float) -> float:
    """`pi` is itself rounded, so `sin(pi)` misses zero by that much."""
    value = function(angle)
    return 0.0 if abs(value) < min(NOISE * abs(angle), 1e-9) else value


def _tan(angle: float) -> float:
    if not _wave(math.cos, angle):
        raise ValueError("math domain error")
    return _wave(math.tan, angle)


def _folded(step: Callable[[Any, Any], Any], start: int) -> Callable[..., Any]:
    """A function of many numbers, or of one list, that checks the size after each."""

    def fold(*numbers: Any) -> Any:
        total: Any = start
        for number in numbers[0] if len(numbers) == 1 and isinstance(numbers[0], list) else numbers:
            total = plain(settled(step(total, number)))
        return total

    return fold


def plain(value: Any) -> Any:
    """Whole numbers as `int`, which is what `math` and the bit operators take."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    # From 2**53 up every float is whole, but its last digits are made up.
    return int(value) if value % 1 == 0 and (not isinstance(value, float) or abs(value) < 2**53) else value


CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: value for name, value in vars(math).items() if callable(value) and not name.startswith("_")},
    "abs": abs,
    "comb": _comb,
    "cos": partial(_wave, math.cos),
    "factorial": lambda n: _perm(n),
    "float": lambda number: number + 0,
    "fsum": _folded(add, 0),
    "int": math.trunc,
    "lcm": _folded(math.lcm, 1),
    "ln": math.log,
    "max": max,
    "min": min,
    "percent": lambda number: number / Fraction(100),
    "perm": _perm,
    "pow": power,
    "prod": _folded(operator.mul, 1),
    "round": _round,
    "sin": partial(_wave, math.sin),
    "sum": _folded(add, 0),
    "tan": _tan,
}
