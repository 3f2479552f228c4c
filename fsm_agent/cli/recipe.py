"""How the command line builds an agent. `run` stores that with the run, so that `resume` needs no options."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
from attrs import asdict, evolve, frozen

from fsm_agent.agent import Agent
from fsm_agent.cli.loading import load_agent, load_object, load_tools, located
from fsm_agent.errors import NotFound, StoreError, UsageError
from fsm_agent.machine.setup import Limits
from fsm_agent.runner import bridge
from fsm_agent.runner.deps import builder
from fsm_agent.store.store import Store
from fsm_agent.views.terminal import say

DEFAULT_MODELS = {"OPENAI_API_KEY": "openai:gpt-5.4-mini", "ANTHROPIC_API_KEY": "anthropic:claude-haiku-4-5"}
WITHHELD = "withheld"
GOES_WITH_AGENT = ("folder", "agent", "deps", "deps_folder")

_OPTIONS = (
    click.option("--model", help="local, local:REPO, openai:NAME, anthropic:NAME, or a NAME for Chat Completions."),
    click.option("--base-url", metavar="URL", help="Another server. If it needs a key, set $FSM_AGENT_API_KEY."),
    click.option(
        "--tools",
        multiple=True,
        metavar="NAME_OR_FILE",
        help="calculator (the default), search, ask_user, a .py file, module:name, a folder or a .db file. Repeatable.",
    ),
    click.option("--instructions", help="Added to the default instructions."),
    click.option("--protocol", type=click.Choice(["native", "text"]), help="text is for models with no tool API."),
    click.option("--max-iterations", type=int, metavar="N", help="Model replies in a turn."),
    click.option("--token-budget", type=int, metavar="N", help="Tokens in a turn."),
    click.option("--agent", metavar="MODULE:NAME", help="An Agent in your code, in place of the options above."),
    click.option("--deps", metavar="MODULE:NAME", help="A function that builds the deps. It may take the run's id."),
)


def agent_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


@frozen(kw_only=True)
class Recipe:
    folder: str
    model: str | None = None
    base_url: str | None = None
    tools: tuple[str, ...] = ()
    instructions: str | None = None
    protocol: str | None = None
    max_iterations: int | None = None
    token_budget: int | None = None
    agent: str | None = None
    deps: str | None = None
    deps_folder: str | None = None
    """Where `deps` was given, if that is not `folder`."""

    def build(self, location: str | None) -> Agent[Any]:
        folder = Path(self.folder)
        if self.agent:
            if other := [name for name in _given(asdict(self)) if name not in GOES_WITH_AGENT]:
                raise UsageError(
                    f"--agent brings its own settings, so --{other[0].replace('_', '-')} cannot go with it."
                )
            return load_agent(self.agent, location, folder)
        if self.base_url == WITHHELD:
            raise UsageError("The run's --base-url may have held a secret, so it was not stored. Give it again.")
        return Agent(
            self.model or _default_model(self.base_url),
            tools=load_tools(self.tools or ["calculator"], folder),
            instructions=self.instructions,
            limits=Limits(**_given({"max_iterations": self.max_iterations, "token_budget": self.token_budget})),
            base_url=self.base_url,
            api_key=(os.environ.get("FSM_AGENT_API_KEY") or None) if self.base_url else None,
            protocol=self.protocol or "native",
            store=location,
        )

    def make_deps(self, run_id: str) -> Any:
        build = builder(load_object(self.deps, Path(self.deps_folder or self.folder)) if self.deps else None)
        try:
            return bridge.call(build(run_id))
        except Exception as error:
            raise UsageError(f"--deps {self.deps} raised {located(error)}") from error

    def stored(self) -> str:
        url = urlsplit(self.base_url or "")
        return json.dumps(_given(asdict(evolve(self, base_url=WITHHELD) if "@" in url.netloc or url.query else self)))


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, (), [])}


def new_recipe(options: dict[str, Any]) -> Recipe:
    recipe = Recipe(folder=os.getcwd(), **options)
    return recipe if recipe.agent or recipe.model else evolve(recipe, model=_default_model(recipe.base_url))


def recipe_for(run_id: str, location: str | None, options: dict[str, Any]) -> Recipe:
    """What `run` recorded, with the options that were given now on top."""
    given = _given(options)
    recorded = None
    with suppress(*([StoreError, NotFound] if "agent" in given else [])):  # The agent may name its own store.
        recorded = Store(location, create=False).peek(run_id)._head.recipe
    then = json.loads(recorded or "{}")
    given["deps_folder"] = os.getcwd() if "deps" in given else then.get("folder")
    if "agent" in given:
        return new_recipe(_given({"deps": then.get("deps")}) | given)
    if not then:
        if "model" not in given:
            raise UsageError(
                f"Run {run_id!r} was not started by `fsm-agent run` in this store, so its code is not known. "
                "Give --agent module:name, or --model and --tools."
            )
        return new_recipe(given)
    if "model" in given:  # A server and its key belong to the model that they were given with.
        then.pop("base_url", None)
    if "tools" in given:
        given["folder"] = os.getcwd()
    return Recipe(**(then | given))


def _default_model(base_url: str | None) -> str:
    if model := os.environ.get("FSM_AGENT_MODEL"):
        say(f"Using {model}, from $FSM_AGENT_MODEL.", err=True)
        return model
    if base_url:
        raise UsageError("--base-url needs --model NAME.")
    for variable, model in DEFAULT_MODELS.items():
        if os.environ.get(variable):
            say(f"Using {model}, since ${variable} is set.", err=True)
            return model
    raise UsageError(
        "No model is chosen. Use --model local (on this machine, no key), --model openai:NAME with $OPENAI_API_KEY, "
        "--model anthropic:NAME with $ANTHROPIC_API_KEY, or --model NAME --base-url URL."
    )
