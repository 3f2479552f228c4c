"""Declaring tools, checking arguments and running calls."""

from __future__ import annotations

import asyncio
import contextvars
import datetime
import enum
import functools
import json
import sys
import tarfile
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Generic, Literal, NamedTuple, TypedDict, TypeVar

import attrs
import jsonschema
import pydantic
import pytest
from helpers import check_transcript, echo, guards, recorder, said

from fsm_agent import Context, ToolError, UsageError, tool
from fsm_agent.machine.facts import CallRetried, Reply
from fsm_agent.machine.messages import ToolCall
from fsm_agent.models.encoding import portable
from fsm_agent.testing import call

if TYPE_CHECKING:
    from nowhere import Shop


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@attrs.define
class Part:
    name: str = attrs.field(validator=attrs.validators.min_len(1))
    parts: list[Part] = attrs.Factory(list)


@dataclass
class Box:
    size: Size
    part: Part


class Buyer(pydantic.BaseModel):
    name: str


class Pair(NamedTuple):
    n: int
    part: Part


class Address(TypedDict, total=False):
    city: str


T = TypeVar("T")


@attrs.define
class Dated(Generic[T]):
    value: T
    day: datetime.date = attrs.field(converter=datetime.date.fromisoformat)


def result_of(make, function, arguments):
    made = function if hasattr(function, "spec") else tool(function, name="f")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return said(make([ToolCall("", made.name, text), "Done"], made).run("Go"), "observation")[0]


def test_a_tool_gets_values_of_its_declared_types(make):
    got = []

    @tool
    def order(
        box: Box, buyer: Buyer, day: datetime.date, /, note: str | None = None, json: tuple[int, ...] = ()
    ) -> str:
        """Place an order.

        Args:
            day: When to ship.
        """
        got.append((box, buyer, day, note, json))
        return "ok"

    box = {"size": "large", "part": {"name": "a", "parts": [{"name": "b"}]}}
    arguments = {"box": box, "buyer": {"name": "Ann"}, "day": "2027-01-02", "json": [1]}
    schema = order.spec.parameters
    jsonschema.validate(arguments, schema)
    assert (order.spec.description, schema["required"]) == ("Place an order.", ["box", "buyer", "day"])
    assert schema["properties"]["day"]["description"] == "When to ship."
    assert result_of(make, order, arguments) == "ok"
    assert got == [(Box(Size.LARGE, Part("a", [Part("b")])), Buyer(name="Ann"), datetime.date(2027, 1, 2), None, (1,))]
    box["part"]["name"] = ""
    assert "did not run" in result_of(make, order, arguments) and len(got) == 1


def test_methods_partials_objects_and_local_classes_are_tools(make):
    @dataclass
    class Point:
        x: int

    class Till:
        def plain(self, point: Point) -> int:
            return point.x

        @tool
        async def decorated(self, n: int) -> int:
            return n + 1

        def __call__(self, n: int) -> int:
            return n + 2

    def keyed(n: int, key: str) -> str:
        return f"{n}{len(key)}"

    agent = make([[call("plain", point={"x": 1}), *(call(name, n=1) for name in ("decorated", "till", "keyed"))], "Ok"])
    for each in (Till().plain, Till().decorated, Till(), functools.partial(keyed, key="s3cret")):
        agent.add_tool(each)
    run = agent.run("Go")
    assert said(run, "observation") == ["1", "2", "3", "16"]
    assert "s3cret" not in json.dumps(agent.store.export(run.id))
    with pytest.raises(UsageError, match="instance"):
        agent.add_tool(tool(Till.plain, name="other"))


def test_context_carries_deps_and_stays_hidden(make):
    seen = []

    @tool
    def peek(ctx: Context[Shop], **rest: str) -> None:
        seen.append(ctx)

    agent = make([[call("peek"), call("peek", a="1"), call("peek", ctx="x")], "Done"], peek)
    agent.run("Go", run_id="r", deps="the-deps")
    assert peek.spec.parameters["properties"] == {}
    assert [(ctx.deps, ctx.run_id) for ctx in seen] == [("the-deps", "r")] * 2 and seen[0].call_key != seen[1].call_key
    assert "the-deps" not in json.dumps(agent.store.export("r"))


def nothing() -> str:
    return "ran"


def mixed(text: str, items: list[int], flag: bool = True) -> str:
    return repr((text, items, flag))


@pytest.mark.parametrize(
    ("function", "arguments", "result"),
    [
        (nothing, "", "ran"),
        (nothing, "null", "ran"),
        (echo, '```json\n{"text": "a"}\n```', "a"),
        (echo, json.dumps('{"text": "a"}'), "a"),
        (echo, '{"text": "a\nb"}', "a\nb"),
        (echo, {"text": '```{"a": 1}```'}, '```{"a": 1}```'),
        (mixed, {"text": "[1]", "items": "[1]", "flag": "false"}, "('[1]', [1], False)"),
    ],
)
def test_arguments_in_an_odd_wrapping_run(make, function, arguments, result):
    assert result_of(make, function, arguments) == result


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("amount=5", "JSON"),
        ('{"amount": 1}{"amount": 2}', "JSON"),
        ('{"amount": 1', "JSON"),
        ('{"amount": NaN}', "finite"),
        ("[1]", "object"),
        ("[" * 100_000, "nested"),
        ("{}", "amount: Field required"),
        ('{"amount": 1, "tip": 2}', "tip"),
        ('{"amount": true}', "number"),
        ('{"amount": 1, "unit": "yen"}', "'usd' or 'eur'"),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_arguments_do_not_run(make, arguments, told):
    def pay(amount: float, unit: Literal["usd", "eur"] = "usd") -> None:
        raise AssertionError

    result = result_of(make, pay, arguments)
    assert "did not run" in result and told in result and '"amount"' in result


def test_a_call_that_was_cut_off_never_runs(make):
    pay, effects = recorder()
    run = make([Reply("", (call("pay", amount=1), call("pay", amount=10)), finish="length"), "Done"], pay).run("Go")
    assert effects == [1] and "cut off" in said(run, "observation")[1]


def test_a_given_schema_alone_decides(make):
    def loose(n: int) -> str:
        return repr(n)

    made = tool(loose, parameters={"type": "object", "properties": {"n": {"enum": ["one"]}}, "required": ["n"]})
    assert result_of(make, made, {"n": "one"}) == "'one'"
    assert "is not one of" in result_of(make, made, {"n": 1})
    with pytest.raises(UsageError, match="bare map"):
        tool(loose, parameters={"n": {"type": "integer"}})


def test_names_are_mapped_and_a_clash_is_an_error(make):
    run = make([call("math_sum", text="a"), call("sum"), "Done"], tool(echo, name="math.sum")).run("Go")
    assert run.trace[0]["tool"] == "math.sum"
    assert said(run, "observation") == ["a", "Error: unknown tool sum. The tools are: math_sum."]
    for other in ("math.sum", "math_sum"):
        with pytest.raises(UsageError, match="Two tools"):
            make([], tool(echo, name="math.sum"), tool(echo, name=other))


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (datetime.date(2027, 1, 2), "2027-01-02"),
        ({"price": Decimal("1.10"), "city": "東京"}, '{"price": "1.10", "city": "東京"}'),
        (b"caf\xc3\xa9 \xff", "café \\xff"),
        (None, "None"),
        (iter(range(2)), "[0, 1]"),
        ([Pair(1, Part("a"))], '[{"n": 1, "part": {"name": "a", "parts": []}}]'),
        ("a\0b\ud800", "a\\x00b\\ud800"),
        (Part("a"), '{"name": "a", "parts": []}'),
        (Unprintable(), "<Unprintable that cannot be shown>"),
        (circular(), "[[...]]"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_result_becomes_valid_text(make, value, text):
    agent = make([call("get"), "Done"], tool(lambda: value, name="get"))
    run = agent.store.get(agent.run("Go").id)
    assert said(run, "observation") == [text] and "tool_failed" not in guards(run)


@pytest.mark.parametrize(
    ("fail", "told"),
    [
        (lambda: 1 / 0, "Error: ZeroDivisionError: division by zero"),
        (lambda: sys.exit(2), "exit(2)"),
        (lambda: next(iter(())), "StopIteration"),
        (lambda: (_ for _ in ()).throw(ToolError("No such order.")), "Error: No such order."),
        (lambda: (_ for _ in ()).throw(asyncio.CancelledError()), "CancelledError"),
    ],
)
def test_any_failure_becomes_an_observation(make, fail, told):
    assert told in result_of(make, fail, {})


def test_calls_run_side_by_side_and_keep_their_order_whatever_their_ids(make):
    barrier, second_done = threading.Barrier(3, timeout=30), threading.Event()

    def meet(n: int) -> int:
        barrier.wait()
        second_done.set() if n == 2 else second_done.wait(30)
        return n

    def reply(ids):
        return [ToolCall(call_id, "meet", json.dumps({"n": n})) for n, call_id in enumerate(ids)]

    run = make([reply(["a", "a", ""]), reply(["a", "fsm000002", "b"]), "Done"], meet).run("Go")
    assert said(run, "observation") == ["0", "1", "2"] * 2
    check_transcript(run.messages)


def test_a_tool_runs_in_its_callers_context(make):
    user = contextvars.ContextVar("user")

    async def who_async() -> str:
        return user.get()

    agent = make([[call("who"), call("who_async")], "Done"], tool(lambda: user.get(), name="who"), who_async)
    user.set("ann")
    assert said(agent.run("Go"), "observation") == ["ann", "ann"]


@pytest.mark.parametrize(
    ("options", "error", "attempts"),
    [
        ({"idempotent": True}, ConnectionError, 3),
        ({"idempotent": True}, type("ReadTimeout", (Exception,), {}), 3),
        ({"idempotent": True}, ValueError, 1),
        ({"idempotent": True, "retries": 0}, ConnectionError, 1),
        ({}, ConnectionError, 1),
        ({"retries": 1}, ConnectionError, 2),
        ({"retries": 1}, TimeoutError, 1),
    ],
)
def test_what_is_retried(make, options, error, attempts):
    keys = []

    def flaky(ctx: Context) -> None:
        keys.append(ctx.call_key)
        raise error("down")

    run = make([call("flaky"), "Done"], tool(flaky, **options)).run("Go")
    assert keys == keys[:1] * attempts
    assert sum(isinstance(step.fact, CallRetried) for step in run.steps) == attempts - 1


def test_after_a_time_out_the_same_call_waits_for_a_person(make):
    release, started = threading.Event(), []

    @tool(timeout=0.05)
    def hang(amount: float, unit: str = "usd") -> None:
        started.append(amount)
        release.wait(60)

    agent = make([call("hang", amount=5), call("hang", amount="5.0", unit="usd"), "Done"], hang)
    run = agent.run("Go")
    release.set()
    assert "outcome is unknown" in said(run, "observation")[0]
    assert [item.kind for item in run.pending] == ["interrupted"] and started == [5]
    agent.store.approve(run.pending[0].id)
    assert agent.resume(run.id).answer == "Done" and started == [5, 5]


def test_less_common_declarations(make):
    class Desk:
        @classmethod
        @tool
        def file(
            cls,
            ctx: Annotated[Context, "hidden"],
            pair: Pair,
            address: Address,
            dated: Dated[int],
            numbers: Annotated[Iterable[int], "Some numbers."],
            amount: Annotated[int, pydantic.Field(alias="Amount")] = 100,
            most: float = float("inf"),
        ) -> str:
            """File it.

            Args:
                pair: Two things.

            Only call this once.
            """
            return repr((ctx.deps, pair.part.name, address, dated.day.year, numbers, amount, most))

    spec = Desk.file.spec
    assert spec.description == "File it.\n\nOnly call this once." and json.dumps(spec.parameters, allow_nan=False)
    assert list(spec.parameters["properties"]) == ["pair", "address", "dated", "numbers", "Amount", "most"]
    assert spec.parameters["properties"]["numbers"]["description"] == "Some numbers."
    arguments = {"pair": [1, {"name": "a"}], "address": {}, "dated": {"value": 1, "day": "2027-01-02"}, "numbers": [1]}
    assert result_of(make, Desk.file, arguments | {"Amount": 7}) == "(None, 'a', {}, 2027, [1], 7, inf)"
    assert "did not run" in result_of(make, Desk.file, arguments | {"numbers": [True]})


def wrapped_time_out():
    try:
        raise TimeoutError
    except TimeoutError as error:
        raise RuntimeError("failed") from error


def grouped_time_out():
    raise ExceptionGroup("tasks", [TimeoutError("slow")])


def reset():
    raise ConnectionResetError


@pytest.mark.parametrize("fail", [wrapped_time_out, grouped_time_out, reset])
def test_a_request_that_went_unanswered_is_not_repeated_however_it_is_spelled(make, fail):
    keys = iter(range(100))

    def pay(box: Box, key: int = pydantic.Field(default_factory=lambda: next(keys))) -> None:
        fail()

    first = call("pay", box={"size": "small", "part": {"name": "a"}})
    second = call("pay", box={"part": {"parts": [], "name": "a"}, "size": "small"})
    run = make([first, second], pay).run("Go")
    assert [item.kind for item in run.pending] == ["interrupted"] and len(said(run, "observation")) == 1


@dataclass
class Login:
    credit: float
    password: str = field(default="hunter2", repr=False)


def test_a_result_is_json_without_hidden_fields(make):
    agent = make([call("get"), "Done"], tool(lambda: {"logins": [Login(1.5)], "raw": b"\xff"}, name="get"))
    assert json.loads(*said(agent.run("Go"), "observation")) == {"logins": [{"credit": 1.5}], "raw": "\\xff"}


@pytest.mark.parametrize("kind", [Login, dict[str, float]])
def test_true_is_no_number_inside_an_object(make, kind):
    def add(login):
        return "ran"

    add.__annotations__ = {"login": kind}
    [result] = said(make([call("add", login={"credit": True}), "Done"], add).run("Go"), "observation")
    assert "not true or false" in result


@pytest.mark.parametrize("error", [type("ConnectorConfigError", (ValueError,), {}), tarfile.ReadError])
def test_an_error_that_only_sounds_like_the_network_is_a_plain_failure(make, error):
    attempts = []

    @tool(retries=2)
    def pay() -> str:
        attempts.append(1)
        raise error("bad")

    [result] = said(make([call("pay"), "Done"], pay).run("Go"), "observation")
    assert (result, attempts) == (f"Error: {error.__name__}: bad", [1])


def test_a_parameter_named_like_a_keyword_is_made_portable():
    def show(examples: tuple[str, int]) -> None: ...

    assert "items" in portable(tool(show).spec).parameters["properties"]["examples"]
