"""Steps as rows. Every fact carries an explicit type tag, and loading one runs no code."""

import hashlib
import json
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, get_args

from fsm_agent.machine.facts import Fact, Step
from fsm_agent.machine.messages import to_json
from fsm_agent.machine.setup import Limits, Setup

if TYPE_CHECKING:
    import cattrs

KINDS: dict[str, type[Fact]] = {kind.__name__: kind for kind in get_args(Fact)}
STEP_COLUMNS = "seq, source, dest, guard, kind, fact, at, setup, inherited"

StepRow = tuple[int, str, str, str | None, str | None, str | None, float, str | None, str | None]


@cache
def converter() -> "cattrs.Converter":
    from cattrs.gen import make_dict_unstructure_fn
    from cattrs.preconf.json import make_converter

    made = make_converter(omit_if_default=True)
    # Limits are stored in full, so that a change of their defaults cannot change an old run.
    made.register_unstructure_hook(Limits, make_dict_unstructure_fn(Limits, made))
    made.register_unstructure_hook(Setup, make_dict_unstructure_fn(Setup, made))
    return made


@cache
def _reader(kind: str) -> Callable[[Any, type[Fact]], Fact]:
    return converter().get_structure_hook(KINDS[kind])


@lru_cache(maxsize=64)
def encode_setup(setup: Setup) -> tuple[str, str]:
    """The setup's id and its JSON."""
    body = to_json(converter().unstructure(setup))
    return hashlib.sha256(body.encode()).hexdigest()[:16], body


@lru_cache(maxsize=64)
def decode_setup(body: str) -> Setup:
    return converter().structure(json.loads(body), Setup)


def encode_step(step: Step) -> StepRow:
    fact = step.fact
    return (
        step.seq,
        step.source,
        step.dest,
        step.guard,
        None if fact is None else type(fact).__name__,
        None if fact is None else to_json(converter().unstructure(fact)),
        step.at.timestamp(),
        None if step.setup is None else encode_setup(step.setup)[0],
        None if step.inherited is None else to_json(step.inherited),
    )


def decode_step(row: StepRow, setups: Mapping[str, str]) -> Step:
    seq, source, dest, guard, kind, fact, at, setup, inherited = row
    return Step(
        seq,
        source,
        dest,
        guard,
        None if kind is None else _reader(kind)(json.loads(fact or "{}"), KINDS[kind]),
        moment(at),
        None if setup is None else decode_setup(setups[setup]),
        None if inherited is None else tuple(json.loads(inherited)),
    )


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
