"""`specserve verify`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..terminal import show
from .options import (
    adapter_option,
    baseline_option,
    json_option,
    print_json,
    prompt_options,
    require_plain_side,
    with_client,
)

if TYPE_CHECKING:
    from ...client import Client

_SHOWN_DIFFERENCES = 5


@click.command()
@with_client
@baseline_option
@adapter_option
@prompt_options(limit=8)
@click.option(
    "--max-tokens", default=48, show_default=True, type=click.IntRange(1), help="The most tokens in each greedy answer."
)
@click.option(
    "--concurrency",
    default=8,
    show_default=True,
    type=click.IntRange(2, 1024),
    help="How many requests to run at once.",
)
@click.option(
    "--samples",
    default=400,
    show_default=True,
    type=click.IntRange(0),
    help="How many answers the test of sampling draws; 0 skips that test.",
)
@json_option
def verify(
    client: "Client",
    baseline: "Client | None",
    adapter: str | None,
    prompts: Path | None,
    limit: int,
    raw: bool,
    max_tokens: int,
    concurrency: int,
    samples: int,
    as_json: bool,
) -> None:
    """Check that speculation leaves a server's answers unchanged.

    Exits with status 1 if it finds a bug. Where two tokens were almost tied and rounding chose the other, the
    difference is shown but is not counted as a bug.

    \b
      specserve verify --url 127.0.0.1:8001 --prompts mine.jsonl
    """
    from ...bench.prompts import choose_prompts, with_later_turns
    from ...verify.comparison import Sides
    from ...verify.greedy import GreedyChecks
    from ...verify.sampled import sampling_checks

    if 0 < samples < 50:
        raise click.UsageError(f"--samples {samples} is too few to show any bias. Ask for 50 or more, or 0 to skip.")
    chosen = choose_prompts(prompts, limit)
    require_plain_side(client, baseline)
    sides = Sides(client, baseline, concurrency, adapter)
    raw = raw or sides.info.chat is False
    chosen = with_later_turns(
        chosen,
        lambda p: (
            sides.generate(sides.plain, p.text if raw else p.messages, max_tokens=max_tokens, draft_tokens=0).text
        ),
    )
    outcomes = list(GreedyChecks(sides, [p.text if raw else p.messages for p in chosen], max_tokens).run())
    outcomes += sampling_checks(sides, samples) if samples else []
    bugs = sum(outcome.status == "bug" for outcome in outcomes)
    if as_json:
        details = {"ok": not bugs, "server": asdict(sides.info), "checks": [asdict(outcome) for outcome in outcomes]}
        print_json({"format": "specserve-verify", "version": 1, **details})
    else:
        for outcome in outcomes:
            show(f"{outcome.status.upper():9}{outcome.check}: {outcome.detail}")
            for difference in sorted(outcome.differences, key=lambda d: not d.is_bug)[:_SHOWN_DIFFERENCES]:
                show(f"{'':9}{difference}")
        show(f"{bugs} of {len(outcomes)} checks found a bug." if bugs else "No bug was found.")
    if bugs:
        raise click.exceptions.Exit(1)
