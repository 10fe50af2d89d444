"""`specserve bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...runtime.api.errors import SpecserveError
from .options import (
    Number,
    adapter_option,
    baseline_option,
    json_option,
    plot_option,
    print_json,
    prompt_options,
    require_plain_side,
    with_client,
)

if TYPE_CHECKING:
    from ...client import Client


class _Numbers(click.ParamType):  # type: ignore[type-arg]
    name = "N[,N...]"

    def __init__(self, each: Any) -> None:
        self._each = each

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        return [self._each.convert(part, param, ctx) for part in value.split(",")]


@click.command()
@with_client
@baseline_option
@adapter_option
@prompt_options()
@click.option(
    "--concurrency",
    default="1,4,16",
    show_default=True,
    type=_Numbers(click.IntRange(1, 1024)),
    help="How many requests to run at once. Each number is measured in turn.",
)
@click.option(
    "--max-tokens", default=64, show_default=True, type=click.IntRange(2), help="The most tokens in each answer."
)
@click.option("--temperature", default=0.0, show_default=True, help="The sampling temperature; 0 is greedy.")
@click.option("--draft-tokens", type=click.IntRange(1), help="Measure a fixed draft length, not the server's choice.")
@click.option("--predictions", is_flag=True, help="Send each prompt's `prediction` field, except for plain decoding.")
@click.option("--against", metavar="URL", help="Also measure this OpenAI-compatible server.")
@click.option(
    "--against-model", help="The model to ask for at --against. By default --adapter, or the first that it lists."
)
@click.option("--against-key", envvar="SPECSERVE_AGAINST_KEY", show_envvar=True, help="The API key for --against.")
@click.option(
    "--min-speedup",
    type=_Numbers(Number(0)),
    help="Exit with status 1 below this speed-up. Give one figure, or one for each concurrency.",
)
@plot_option
@json_option
def bench(
    client: "Client",
    concurrency: list[int],
    min_speedup: list[float] | None,
    plot: Path | None,
    as_json: bool,
    **run: Any,
) -> None:
    """Measure a running server with speculation on and off.

    \b
      specserve bench
      specserve bench --prompts mine.jsonl --concurrency 1 --min-speedup 1.3
    """
    from ...bench.report import plot_report, print_report

    if min_speedup and len(min_speedup) not in (1, len(concurrency)):
        raise click.UsageError(f"--min-speedup needs one figure, or {len(concurrency)}: one for each concurrency.")
    report = _run(client, concurrency, **run)
    if as_json:
        print_json(report)
    else:
        print_report(report)
    if plot:
        plot_report(report, plot)
    if min_speedup:
        _require_speedups(report["levels"], min_speedup * (len(concurrency) // len(min_speedup)))


def _run(
    client: "Client",
    concurrency: list[int],
    baseline: "Client | None",
    adapter: str | None,
    prompts: Path | None,
    limit: int | None,
    raw: bool,
    draft_tokens: int | None,
    predictions: bool,
    against: str | None,
    against_model: str | None,
    against_key: str | None,
    **sampling: Any,
) -> dict[str, Any]:
    from ...bench.measure import WARM_UP, OpenAIContender, measure, specserve_contender, timed
    from ...bench.prompts import choose_prompts, with_later_turns
    from ...bench.report import PLAIN, SPECULATIVE, make_report, summarize

    chosen = choose_prompts(prompts, limit)
    if predictions and not any(prompt.prediction for prompt in chosen):
        raise click.UsageError(
            "--predictions is set, but no prompt has a field named prediction. Add some to --prompts."
        )
    require_plain_side(client, baseline)
    raw = raw or client.describe().chat is False
    options: dict[str, Any] = sampling | {"adapter": adapter}
    chosen = with_later_turns(chosen, lambda p: client.generate(p.text if raw else p.messages, **options).text)
    contenders = {
        name: specserve_contender(
            side, raw, cold=True, predicts=predictions and name != PLAIN, draft_tokens=length, **options
        )
        for name, side, length in ((SPECULATIVE, client, draft_tokens), (PLAIN, baseline or client, 0))
    }
    if against:
        settings = {**sampling, "model": against_model or adapter}
        contenders["against"] = OpenAIContender(against, settings, against_key, raw, client.timeout, predictions)
    for contender in contenders.values():
        timed(contender, WARM_UP)
    levels = [summarize(level, measure(contenders, chosen, level)) for level in concurrency]
    details = {"model": client.model, "prompts": len(chosen), "draft_tokens": draft_tokens, "cold_prompts": True}
    return make_report({**details, "predictions": predictions, **options}, levels)


def _require_speedups(levels: list[dict[str, Any]], floors: list[float]) -> None:
    for level, floor in zip(levels, floors, strict=True):
        speedup, at = level["speedup"], f"At concurrency {level['concurrency']}"
        if speedup is None:
            raise SpecserveError(f"{at} the answers were too short to time. Use prompts with longer answers.")
        if not speedup >= floor:
            raise SpecserveError(f"{at} the speed-up is {speedup:.2f}x, below --min-speedup {floor:g}.")
