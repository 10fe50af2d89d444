"""`specserve tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from specserve.cli.commands.options import Number, json_option, plot_option, print_json, prompt_options
from specserve.machine.packages import require_extra
from specserve.runtime.api.options import MAX_DRAFT_TOKENS, Options
from specserve.runtime.backends import BACKENDS

from .options import RECIPE, backend_option, gpu_option

if TYPE_CHECKING:
    from ..tuning.tuner import GivenCosts

_ENGINES = sorted(name for name, backend in BACKENDS.items() if backend.in_process)


@click.command()
@click.argument("recipe", type=RECIPE, required=False)
@prompt_options(limit=24)
@click.option("--draft", "drafts", multiple=True, help="Another draft model or head to rank. May be repeated.")
@click.option(
    "--max-tokens", default=64, show_default=True, type=click.IntRange(2), help="The most tokens in each answer."
)
@click.option("--temperature", default=0.0, show_default=True, help="The sampling temperature; 0 is greedy.")
@click.option("--top-k", default=0, help="Sample from this many of the likeliest tokens.")
@click.option("--top-p", default=1.0, help="Sample from the likeliest tokens with this much probability.")
@click.option("--draft-tokens", type=click.IntRange(1, MAX_DRAFT_TOKENS), help="Predict for this draft length only.")
@gpu_option
@backend_option
@click.option(
    "--engine",
    type=click.Choice(_ENGINES),
    help="The backend that runs the models for this measurement. By default whichever suits them.",
)
@click.option(
    "--target-ms",
    type=Number(0, min_open=True),
    help="Use this time for one step of the target, instead of measuring it.",
)
@click.option(
    "--draft-ms",
    type=Number(0),
    multiple=True,
    help="The time for one step of the draft. Give it once, or once for each draft.",
)
@click.option(
    "--verify-ms", type=Number(0), default=0.0, help="The time that each drafted token adds to the target's step."
)
@click.option(
    "--cost-ratio", type=Number(0), help="The draft's time for a step divided by the target's, in place of --draft-ms."
)
@click.option("--acceptance", type=Number(0, 1), help="Assume this acceptance rate, and run no model.")
@plot_option
@json_option
def tune(plot: Path | None, as_json: bool, **arguments: Any) -> None:
    """Predict what speculation will gain, before building.

    Exits with status 1 if no draft model or head is predicted to be worth using.

    \b
      specserve tune recipe.yaml --prompts mine.jsonl --draft org/a-small-model --draft org/an-eagle3-head
      specserve tune recipe.yaml --prompts mine.jsonl --gpu H100
      specserve tune --acceptance 0.5 --cost-ratio 0.4
    """
    require_extra("build", "tune")
    from ..tuning.display import plot_report, print_report

    costs = _given_costs(*(arguments.pop(name) for name in ("target_ms", "draft_ms", "verify_ms", "cost_ratio")))
    report = _run(costs, **arguments)
    print_json(report) if as_json else print_report(report)
    if plot:
        plot_report(report, plot)
    if not report["verdict"]["pays"]:
        raise click.exceptions.Exit(1)


def _given_costs(
    target: float | None, drafts: tuple[float, ...], verify: float, ratio: float | None
) -> "GivenCosts | None":
    from ..tuning.tuner import GivenCosts

    if ratio is not None and (drafts or (verify and not target)):
        raise click.UsageError("Give either --cost-ratio, or --target-ms and --draft-ms.")
    if ratio is not None:
        return GivenCosts(target or 1.0, [ratio * (target or 1.0)], verify)
    if not target and (drafts or verify):
        raise click.UsageError("--draft-ms and --verify-ms need --target-ms.")
    return GivenCosts(target, drafts, verify) if target else None


def _run(
    costs: "GivenCosts | None",
    recipe: Path | None,
    drafts: tuple[str, ...],
    prompts: Path | None,
    limit: int,
    raw: bool,
    draft_tokens: int | None,
    gpu: str | None,
    backend: str | None,
    engine: str | None,
    acceptance: float | None,
    **sampling: Any,
) -> dict[str, Any]:
    from specserve.bench.prompts import choose_prompts

    from ..recipe import load_recipe
    from ..tuning.tuner import USUAL_LONGEST, Settings, Tuner, assumed_report

    lengths = [draft_tokens] if draft_tokens else []
    if acceptance is not None and prompts:
        raise click.UsageError("--prompts measures the acceptance rate, and --acceptance assumes it. Drop one.")
    if costs and gpu:
        raise click.UsageError("--gpu estimates the costs, and you have also given them. Drop one.")
    if recipe is None:
        if acceptance is None or costs is None:
            raise click.UsageError("Give a RECIPE, or --acceptance with --cost-ratio.")
        return assumed_report(
            acceptance,
            lengths or range(1, USUAL_LONGEST + 1),
            {"source": "given"},
            costs.table(drafts or ["the draft"]),
            True,
        )
    chosen = choose_prompts(prompts, limit)
    settings = Settings(lengths, Options(**sampling), raw, engine, costs)
    tuner = Tuner(load_recipe(recipe, backend, gpu), drafts, settings)
    return tuner.from_prompts(chosen) if acceptance is None else tuner.from_acceptance(acceptance)
