import math
import random
from contextlib import suppress
from fractions import Fraction

import pytest

from fsm_agent.errors import ToolError
from fsm_agent.tools import calculator

RESULTS = {
    "14.0 / 123.9 * 100": "11.2994350282486",
    "2**100": str(2**100),
    "7 // 2 + 7 % 4 + 7 mod 5": "8",
    "10 % -3": "-2",
    "1 << 10 >> 2": "256",
    "math.sqrt(16) + SQRT(9) + math.e * 0": "7",
    "comb(52, 5) + factorial(5.0) + perm(5, 2)": "2599100",
    "comb(10**30, 10**30 - 1)": str(10**30),
    "factorial(1400) / factorial(1399)": "1400",
    "gcd(120,360) + lcm(4, 6) + pow(2, 10, 1000)": "156",
    "sum([0.1, 0.2]) + prod(2, 3) + max([1, 2])": "8.3",
    "round(pi, ndigits=2)": "3.14",
    "(-1)**(10**100)": "1",
    "2 * 3^2 + 1": "19",
    "-2^2 + 2^3^2": "508",
    " 6 × 7 ÷ 2 − 1 = ": "20",
    "`3 x 4`\n+ 2x3": "18",
    "3² + 10⁻¹ + 1½": "10.6",
    "√16 + 2√(9) + 5!": "130",
    "１２＋３": "15",
    "2(3 + 4) + (1)(2) + 0pi": "16",
    "15% of $200": "30",
    "200 * (1 + 15%)": "230",
    "10% + 5%": "0.15",
    "10 % + 5 %": "0.15",
    "200 * 15% - 3": "27",
    "14 million / 2.5 thousand": "5600",
    "14,000,000 + 1,234.5": "14001234.5",
    "007 + 1.05 + 1e-03": "8.051",
    "sin(30°)": "0.5",
    "0.1 + 0.2 - 0.3": "0",
    "floor(0.29 * 100)": "29",
    "floor(log(1000, 10))": "3",
    "sqrt(2)**2 - 2": "0",
    "sin(pi) + cos(pi / 2)": "0",
    "sin(1e-20)": "1e-20",
    "round(2.675, 2) + round(2.5) + round(-0.5)": "4.68",
    "1234567890123456.78 - 1234567890123456": "0.78",
    "1 / 3": "0.333333333333333",
    "1 / 8000000": "0.000000125",
    "floor(exp(100))": "2.68811714181614e+43",
    "exp(100)": "2.68811714181614e+43",
    "round(1.0001**100000)": "22015",
    "8**(1/3) + cbrt(-8)": "0",
}
REFUSALS = {
    "too large": [
        "9**9**9",
        "9^9^9",
        "factorial(10**9)",
        "1000000!",
        "comb(10**9, 10**8)",
        "comb(10**3000, 3000)",
        "perm(10**3000, 3000)",
        "1 << 10**10",
        "pow(9, 10**9)",
        "pow(3, 10**3999, 10**3999 + 1)",
        "round(5, -10**9)",
        "1e999999999",
        "1e99999999999999999999999",
        "1.5**10**9",
        "exp(1000)",
        "exp(700) * exp(700)",
        "*".join(["9**4000"] * 100),
        f"prod([{', '.join(['9**4000'] * 100)}])",
        "lcm(9**4000, 9**4000 + 1)",
    ],
    "too long": ["1+" * 5000 + "1"],
    "nested": ["(" * 500 + "1" + ")" * 500, "-" * 1900 + "1", "2**" * 600 + "1"],
    "too close to zero": ["0.5**100000"],
    "comma": ["1,000", "1,000 + 5", "max(1,200)", "sqrt(1,000,000)", "3,5 * 2", "pow(1,000)"],
    "ambiguous": ["200 + 15%", "6/2(1+2)", "1/2pi", "100 / 50% of 10"],
    "percentage or a remainder": ["10%+5%", "7 % - 3"],
    "Dates": ["2024-03-15 - 2024-01-01"],
    "real": ["sqrt(-1)", "(-8)**(1/3)", "log(0)", "tan(pi/2)", "factorial(-1)"],
    "by zero": ["1/0", "1 % 0", "0**-1", "0**-0.5", "1/sin(pi)"],
    "whole numbers": ["factorial(2.5)"],
    "not a number": ["x + 1", "open(1)", "nan", "sqrt"],
    "not arithmetic": ["'a' * 9", "[1] * 9", "2j", "(1).real", "__import__('os').getcwd()", "1 < 2"],
    "Cannot read": ["", "2 +", "5 apples", "1 000", "2 + 2 = 4", "1\0"],
}


@pytest.mark.parametrize(("expression", "result"), RESULTS.items())
def test_what_has_one_reading_is_calculated(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(("cause", "expressions"), REFUSALS.items(), ids=REFUSALS)
def test_a_refusal_names_its_cause(cause, expressions):
    for expression in expressions:
        with pytest.raises(ToolError, match=cause):
            calculator(expression)


def test_decimal_arithmetic_agrees_with_fractions():
    rng = random.Random(1)
    for _ in range(300):
        a, b, c, d = (f"{rng.uniform(0.1, 999):.2f}" for _ in range(4))
        expected = Fraction(a) - Fraction(b) * Fraction(c) ** 2 / Fraction(d)
        assert math.isclose(float(calculator(f"{a} − {b} × {c}^2 ÷ {d} =")), expected, rel_tol=1e-14)


def test_any_call_gives_a_number_or_a_tool_error():
    rng = random.Random(2)
    values = ["0", "-1", "3", "0.5", "pi", "9**4000", "-9**4000", "10**18", "1e-3999", "[1, 2]", "[]", "exp(700)"]
    for name in [*dir(math), "round", "sum", "max", "int", "float", "abs", "percent"] * 25:
        call = f"{name}({', '.join(rng.choices(values, k=rng.randrange(4)))})"
        with suppress(ToolError):
            Fraction(calculator(f"{call} {rng.choice(['+', '*', '/', '**', '%', '//', '<<'])} {rng.choice(values)}"))
