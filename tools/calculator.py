"""A calculator that walks the syntax tree of an expression and runs nothing but arithmetic."""

import ast
import decimal
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from fsm_agent.errors import ToolError
from fsm_agent.toolkit.tool import tool

from ._arithmetic import CONSTANTS, FUNCTIONS, Number, add, check_digits, plain, power, settled, shift_left
from ._notation import as_python

MAX_CHARS = 2_000
MAX_DEPTH = 200
EXACT_DIGITS = 30
ROUNDED_DIGITS = 15
ROUNDING = ("ceil", "floor", "int", "round", "trunc")
OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: add,
    ast.Sub: lambda left, right: add(left, -right),
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: left / (right if isinstance(right, float) else Fraction(right)),
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: power,
    ast.LShift: shift_left,
    ast.RShift: operator.rshift,
}


@tool(idempotent=True)
def calculator(expression: str) -> str:
    """Calculate an arithmetic expression, with + - * / ** and functions such as sqrt, round, log10, ln and sin.

    Args:
        expression: Numbers and operators only, such as (2.5 + 4) * 3 / sqrt(2). Angles are in radians.
    """
    if len(expression) > MAX_CHARS:
        raise ToolError(f"The expression is too long: the limit is {MAX_CHARS:,} characters.")
    source = as_python(expression)
    try:
        return _written(_number(ast.parse(source, mode="eval").body, source, 0))
    except (SyntaxError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "nested too deeply"
        raise ToolError(
            f"Cannot read {expression[:100]!r} ({reason}). Give one expression with no words, units or variables."
        ) from None
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except ArithmeticError:
        raise ToolError("The number is too large: the limit is 1e308 unless it is exact.") from None
    except (TypeError, ValueError) as error:
        raise ToolError(f"Cannot calculate {expression[:100]!r}: {error}.") from None


def _number(node: ast.expr, source: str, depth: int) -> Number:
    if depth > MAX_DEPTH:
        raise ToolError(f"The expression is nested too deeply: the limit is {MAX_DEPTH} operations, one on another.")

    def value(child: ast.expr) -> Any:
        return plain(_number(child, source, depth + 1))

    def argument(child: ast.expr) -> Any:
        return [value(item) for item in child.elts] if isinstance(child, ast.List | ast.Tuple) else value(child)

    match node:
        case ast.Constant(int(whole)) if not isinstance(whole, bool):
            return settled(whole)
        case ast.Constant(float()):
            literal = decimal.Decimal(ast.get_source_segment(source, node) or "")
            check_digits(abs(literal.adjusted()))
            return settled(Fraction(literal))
        case ast.Name(name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return settled(-value(operand) if isinstance(sign, ast.USub) else value(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            _check_percentage(node)
            return settled(OPERATORS[type(op)](value(left), value(right)))
        case ast.Call(ast.Name(name), args, keywords) if name in FUNCTIONS:
            named = {keyword.arg or "": value(keyword.value) for keyword in keywords}
            return _call(name, [argument(arg) for arg in args], named)
        case ast.Name(name) | ast.Call(ast.Name(name)):
            raise ToolError(
                f"{name!r} is not a number. Use digits, pi, e, tau, and these functions with parentheses: "
                f"{', '.join(sorted(FUNCTIONS))}."
            )
        case ast.Tuple():
            raise ToolError("A comma only separates arguments. Give one expression, and write decimals with a point.")
    raise ToolError(f"{ast.get_source_segment(source, node)} is not arithmetic. Use numbers and + - * / // % **.")


def _call(name: str, args: list[Any], named: dict[str, Any]) -> Number:
    try:
        result = FUNCTIONS[name](*args, **named)
    except ValueError:
        raise ToolError(f"{name} has no real value for these arguments.") from None
    except TypeError as error:
        reason = "it takes whole numbers" if "as an integer" in str(error) else "check the number of arguments"
        raise ToolError(f"Wrong arguments for {name}: {reason}.") from None
    if not isinstance(result, int | Number):
        raise ToolError(f"{name} does not give one number here.")
    # Rounding a float does not make its digits exact.
    return settled(float(result) if any(isinstance(arg, float) for arg in args) and name in ROUNDING else result)


def _check_percentage(node: ast.BinOp) -> None:
    def is_percentage(side: ast.expr) -> bool:
        return isinstance(side, ast.Call) and getattr(side.func, "id", "") == "percent"

    one_reading = is_percentage(node.left) or (isinstance(node.left, ast.Constant) and node.left.value == 1)
    if isinstance(node.op, ast.Add | ast.Sub) and is_percentage(node.right) and not one_reading:
        raise ToolError("Adding or subtracting a percentage is ambiguous. Write 200 * (1 + 15%) or 200 + 0.15.")


def _written(number: Number) -> str:
    """Whole numbers and short decimals in full, the rest to the digits that a float gets right."""
    if isinstance(whole := plain(number), int):
        return str(whole)
    ratio = number.as_integer_ratio()
    exact = decimal.Context(prec=EXACT_DIGITS)
    digits = exact.divide(*ratio)
    if isinstance(number, float) or exact.flags[decimal.Inexact]:
        digits = decimal.Context(prec=ROUNDED_DIGITS).divide(*ratio)
    return format(digits.normalize(exact), "f" if -10 < digits.adjusted() < ROUNDED_DIGITS else "e")
