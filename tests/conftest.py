import os
import secrets
from contextlib import contextmanager

import pytest
from hypothesis import settings

from fsm_agent import Agent, Limits
from fsm_agent.testing import ScriptedModel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

SETTINGS = ("FSM_AGENT_STORE", "FSM_AGENT_MODEL", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_BASE_URL")


@pytest.fixture(autouse=True)
def _no_settings_of_the_developer(monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


@contextmanager
def postgres_database():
    """The URL of a new, empty database on the server that $FSM_AGENT_TEST_POSTGRES names."""
    if not (server := os.environ.get("FSM_AGENT_TEST_POSTGRES")):
        pytest.skip("PostgreSQL: set FSM_AGENT_TEST_POSTGRES to a server's URL")
    import psycopg

    name = f"fsm_test_{secrets.token_hex(6)}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    try:
        yield f"{server.rpartition('/')[0]}/{name}"
    finally:
        with psycopg.connect(server, autocommit=True) as admin:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """Where a new store goes. A test that takes this runs on both databases."""
    if request.param == "sqlite":
        yield str(tmp_path / "runs.db")
    else:
        with postgres_database() as url:
            yield url


@pytest.fixture
def make(tmp_path):
    """Builds agents on scripted models. They share one SQLite file, unless given a `store`."""

    def make(script, *tools, **options):
        model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
        options = {"store": tmp_path / "runs.db", "limits": Limits(backoff=0)} | options
        agent = Agent(model, tools=tools, **options)
        agent.requests = model.requests
        return agent

    return make
