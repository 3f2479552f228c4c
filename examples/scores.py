"""Adding up the results of naive_vs_react.py, as a table and a chart."""

from collections import Counter
from collections.abc import Sequence
from math import comb, sqrt

from attrs import frozen

BASELINE = "plain loop"
Z_95 = 1.96


@frozen(kw_only=True)
class Result:
    """One contender on one question. `mentioned` is the lenient grade: the value is somewhere in the answer."""

    contender: str
    shape: str
    question: str
    expected: str | int
    answer: str
    right: bool
    mentioned: bool
    model_calls: int
    input_tokens: int
    output_tokens: int
    guards: dict[str, int]


@frozen(kw_only=True)
class Score:
    """One contender on all questions. `won`, `lost` and `p` compare it with the baseline, question by question."""

    contender: str
    questions: int
    right: int
    interval: tuple[float, float]
    mentioned: int
    won: int
    lost: int
    p: float
    model_calls: int
    input_tokens: int
    output_tokens: int
    guards: dict[str, int]


def wilson(right: int, total: int) -> tuple[float, float]:
    """The 95% interval of a share."""
    middle = right + Z_95**2 / 2
    spread = Z_95 * sqrt(right * (total - right) / total + Z_95**2 / 4)
    return max((middle - spread) / (total + Z_95**2), 0), min((middle + spread) / (total + Z_95**2), 1)


def sign_test(won: int, lost: int) -> float:
    """How often two equal contenders would split their disagreements at least this unevenly."""
    return min(2 * sum(comb(won + lost, k) for k in range(min(won, lost) + 1)) / (1 << (won + lost)), 1)


def summarize(results: Sequence[Result]) -> list[Score]:
    names = dict.fromkeys(result.contender for result in results)
    grouped = {name: [result for result in results if result.contender == name] for name in names}
    return [_score(own, grouped[BASELINE]) for own in grouped.values()]


def _score(own: list[Result], baseline: list[Result]) -> Score:
    right = sum(result.right for result in own)
    margins = Counter(mine.right - theirs.right for mine, theirs in zip(own, baseline, strict=True))
    return Score(
        contender=own[0].contender,
        questions=len(own),
        right=right,
        interval=wilson(right, len(own)),
        mentioned=sum(result.mentioned for result in own),
        won=margins[1],
        lost=margins[-1],
        p=sign_test(margins[1], margins[-1]),
        model_calls=sum(result.model_calls for result in own),
        input_tokens=sum(result.input_tokens for result in own),
        output_tokens=sum(result.output_tokens for result in own),
        guards=dict(sum((Counter(result.guards) for result in own), Counter[str]()).most_common()),
    )


def table(scores: Sequence[Score]) -> str:
    rows = [
        ["Agent", "Right", "95% interval", "Mentioned", f"Against the {BASELINE}", "Model calls", "Tokens in / out"]
    ]
    rows += [
        [
            score.contender,
            f"{score.right} of {score.questions}",
            "{:.0%} to {:.0%}".format(*score.interval),
            str(score.mentioned),
            "" if score.contender == BASELINE else f"+{score.won} -{score.lost}, p = {score.p:.2g}",
            str(score.model_calls),
            f"{score.input_tokens:,} / {score.output_tokens:,}",
        ]
        for score in scores
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += ["", "Guards that fired"]
    for score in scores:
        fired = ", ".join(f"{guard} {count}" for guard, count in score.guards.items())
        lines.append(f"{score.contender:{widths[0]}}  {fired or 'none'}")
    return "\n".join(lines)


def draw(scores: Sequence[Score], model: str, file: str) -> None:
    from matplotlib.figure import Figure

    total = scores[0].questions
    figure = Figure(figsize=(9, 3), dpi=130, layout="constrained")
    figure.suptitle(f"{total} multi-step questions, {model}")
    right, calls, tokens = figure.subplots(1, 3, sharey=True, width_ratios=(2.4, 1, 1))
    names = [score.contender for score in scores]
    colors = ["#2563eb" if name.startswith("fsm-agent") else "#9ca3af" for name in names]
    right.barh(names, [score.right for score in scores], color=colors)
    for row, score in enumerate(scores):
        low, high = (share * total for share in score.interval)
        right.plot([low, high], [row, row], color="#111827", marker="|", linewidth=1)
        right.annotate(str(score.right), (high, row), (5, 0), textcoords="offset points", va="center", weight="bold")
    right.set(xlim=(0, total), xlabel="Right answers, with 95% interval")
    right.invert_yaxis()
    for axes, label, style, sums in (
        (calls, "Model calls a question", "{:.1f}", [score.model_calls for score in scores]),
        (tokens, "Tokens a question", "{:,.0f}", [score.input_tokens + score.output_tokens for score in scores]),
    ):
        axes.bar_label(axes.barh(names, [each / total for each in sums], color=colors), fmt=style, padding=3)
        axes.set(xlabel=label, xticks=[], xmargin=0.35)
    for axes in (right, calls, tokens):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False)
    figure.savefig(file)
