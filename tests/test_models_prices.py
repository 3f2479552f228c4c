"""Prices of replies."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from fsm_agent.machine.facts import Reply
from fsm_agent.machine.messages import Usage
from fsm_agent.prices import cost

AT = datetime(2026, 6, 1, tzinfo=UTC)


def test_cached_tokens_have_their_own_prices():
    reply = Reply(usage=Usage(10_000, 1_000, 6_000, 3_000), model="claude-sonnet-4-6", provider="anthropic")
    per_million = 1_000 * 3 + 6_000 * Decimal("0.3") + 3_000 * Decimal("3.75") + 1_000 * 15
    assert cost(reply, AT) == per_million / 1_000_000


@pytest.mark.parametrize(
    ("model", "provider"), [("gpt-4o-2024-08-06", "openai"), ("deepseek-chat", "api.deepseek.com")]
)
def test_a_listed_model_has_a_price(model, provider):
    assert cost(Reply(usage=Usage(100, 10, 20, 20), model=model, provider=provider), AT) > 0


@pytest.mark.parametrize(
    ("model", "provider", "usage"),
    [
        ("no-such-model", "openai", Usage(1, 1)),
        ("gpt-4o", "localhost", Usage(1, 1)),
        ("gpt-4.1", "api.githubcopilot.com", Usage(1, 1)),
        ("", "", Usage(1, 1)),
        ("gpt-4o", "openai", Usage(1, 1, 50)),
    ],
)
def test_an_unknown_price_is_not_zero(model, provider, usage):
    assert cost(Reply(usage=usage, model=model, provider=provider), AT) is None


def test_a_local_model_is_free():
    assert cost(Reply(usage=Usage(1, 1), model="any", provider="local"), AT) == 0
