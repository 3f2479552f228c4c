"""Compare a single pass, a plain loop and fsm-agent on questions whose later calls need an earlier result.

    python examples/naive_vs_react.py --model local --limit 11 --chart results.png

docs/evaluation.md has the method and the figures.
"""

import asyncio
import json
import tempfile
from collections.abc import AsyncIterator
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

import click
from attrs import asdict
from contenders import CONTENDERS, SharedReplies
from invented_world import SETS, World
from scores import Result, draw, summarize, table

from fsm_agent import AgentError
from fsm_agent.models import Model, ModelFailure, resolve


async def compete(model: Model, world: World, limit: int | None) -> AsyncIterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        tools = world.tools(Path(folder))
        for shape, question in world.questions[:limit]:
            shared = SharedReplies(model)
            for name, contender in CONTENDERS.items():
                attempt = await contender(shared, tools, question.text)
                yield Result(
                    contender=name,
                    shape=shape.__name__,
                    question=question.text,
                    expected=question.answer,
                    answer=attempt.answer,
                    right=world.is_right(question, attempt.answer),
                    mentioned=question.answer in world.values(attempt.answer),
                    model_calls=len(attempt.replies),
                    input_tokens=attempt.usage.input_tokens,
                    output_tokens=attempt.usage.output_tokens,
                    guards=dict(attempt.guards),
                )


async def collect(results: AsyncIterator[Result], log: TextIO | None) -> list[Result]:
    collected = []
    async for result in results:
        collected.append(result)
        click.echo(f"{'right' if result.right else 'wrong'}  {result.shape}, {result.contender}", err=True)
        if log:
            print(json.dumps(asdict(result)), file=log, flush=True)
    return collected


@click.command(help=__doc__.partition("\n")[0])
@click.option("--model", default="local", show_default=True, help="As for Agent(model).")
@click.option("--base-url", help="The model's server.")
@click.option("--api-key", help="The key for that server, if it needs one.")
@click.option("--max-tokens", type=click.IntRange(1), help="The output limit of one reply.")
@click.option("--set", "name", type=click.Choice(list(SETS)), default="report", show_default=True)
@click.option("--limit", type=click.IntRange(1), help="Ask only the first N questions.")
@click.option("--chart", type=click.Path(dir_okay=False, writable=True), help="Draw a chart. Needs matplotlib.")
@click.option("--log", type=click.File("w", lazy=False), help="Write each result as a JSON line as it comes.")
@click.option("--json", "as_json", is_flag=True, help="Print the scores and every answer as JSON.")
def main(
    model: str,
    base_url: str | None,
    api_key: str | None,
    max_tokens: int | None,
    name: str,
    limit: int | None,
    chart: str | None,
    log: TextIO | None,
    as_json: bool,
) -> None:
    if chart and not find_spec("matplotlib"):
        raise click.UsageError("--chart needs matplotlib: pip install matplotlib")
    if chart and not Path(chart).parent.is_dir():
        raise click.UsageError(f"There is no folder {Path(chart).parent} for the chart.")
    settings = {"max_tokens": max_tokens} if max_tokens else None
    try:
        (resolved,) = resolve(model, base_url=base_url, api_key=api_key, settings=settings)
        results = asyncio.run(collect(compete(resolved, World(name), limit), log))
    except (AgentError, ModelFailure) as error:
        raise click.ClickException(str(error)) from None
    scores = summarize(results)
    data = {"model": resolved.name, "set": name, "scores": [*map(asdict, scores)], "results": [*map(asdict, results)]}
    click.echo(json.dumps(data, indent=2) if as_json else table(scores))
    if chart:
        draw(scores, resolved.name, chart)


if __name__ == "__main__":
    main()
