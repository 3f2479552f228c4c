"""Checks of the options that users pass."""

import inspect
import math
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

from fsm_agent.errors import UsageError


def check_count(name: str, value: object, least: int = 1) -> None:
    if not (type(value) is int and value >= least):
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_counts(**options: object) -> None:
    for name, value in options.items():
        check_count(name, value)


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value < math.inf):
        raise UsageError(f"{name} must be a number of seconds above zero, not {value!r}.")


def http_url(url: str) -> SplitResult | None:
    """Its parts, if it is an http(s) URL with a host and a usable port."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    return None


def takes(function: Any, count: int) -> bool:
    """Whether it can be called with that many arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # A built-in with no signature.
        pass
    return True
