"""Checks of the options that the tool factories share."""

import math

from fsm_agent.errors import UsageError


def check_counts(**options: int) -> None:
    for name, value in options.items():
        if not (type(value) is int and value > 0):
            raise UsageError(f"{name} must be a whole number above zero, not {value!r}.")


def check_timeout(timeout: float) -> None:
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise UsageError(f"timeout must be a number of seconds above zero, not {timeout!r}.")
