"""Turns timings into a report, which is plain data as `--json` prints it, and shows that as tables or a plot."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..cli.tables import format_number, format_speedup, plot_label, print_all, save_plot, table
from ..runtime.api.results import Round
from .measure import Sample, Wave

FORMAT, VERSION = "specserve-bench", 1
SPECULATIVE, PLAIN = "speculative", "plain"

Figures = dict[str, Any]


def make_report(settings: Mapping[str, Any], levels: Sequence[Figures]) -> Figures:
    return {"format": FORMAT, "version": VERSION, "settings": dict(settings), "levels": list(levels)}


def summarize(concurrency: int, waves: Mapping[str, list[Wave]]) -> Figures:
    """The figures for one level of concurrency. Every speed-up compares the speculative run with another run."""
    samples = {name: [sample for wave in runs for sample in wave.samples] for name, runs in waves.items()}
    runs = {name: _run_figures(waves[name], samples[name]) for name in waves}
    # Under load, a request's decoding also waits for other requests' prefills, so only the total is comparable.
    basis = "decode" if concurrency == 1 else "total"
    for name in waves.keys() - {SPECULATIVE}:
        work = [np.array([_work(wave, basis) for wave in waves[key]]) for key in (SPECULATIVE, name)]
        runs[name] |= dict(zip(("speedup", "speedup_interval"), _speedup(*work), strict=True))
    rounds = [round_ for sample in samples[SPECULATIVE] for round_ in sample.rounds]
    names = dict.fromkeys(sample.category for sample in samples[SPECULATIVE])
    return {
        "concurrency": concurrency,
        "speedup_basis": basis,
        "speedup": runs[PLAIN]["speedup"],
        "runs": runs,
        **_per_round(rounds),
        "acceptance_by_position": _by_position(rounds),
        "categories": {name: _category(name, samples[SPECULATIVE], samples[PLAIN]) for name in names},
    }


def _run_figures(waves: Sequence[Wave], samples: Sequence[Sample]) -> Figures:
    per_token = [sample.decode_seconds / sample.decode_tokens for sample in samples if sample.decode_tokens]
    tokens = sum(sample.tokens for sample in samples)
    return {
        "requests": len(samples),
        "tokens": tokens,
        "first_token_ms": _milliseconds([sample.first_seconds for sample in samples]),
        "per_token_ms": _milliseconds(per_token),
        "decode_tokens_per_second": _decode_rate(samples),
        "total_tokens_per_second": tokens / sum(wave.seconds for wave in waves),
    }


def _milliseconds(seconds: Sequence[float]) -> Figures:
    statistics: dict[str, Any] = {"median": np.median, "mean": np.mean, "p99": partial(np.percentile, q=99)}
    return {name: 1000 * float(of(seconds)) if seconds else None for name, of in statistics.items()}


def _decode_rate(samples: Sequence[Sample]) -> float | None:
    return _ratio(sum(s.decode_tokens for s in samples), sum(s.decode_seconds for s in samples))


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _work(wave: Wave, basis: str) -> tuple[float, float]:
    if basis == "total":
        return sum(sample.tokens for sample in wave.samples), wave.seconds
    return sum(s.decode_tokens for s in wave.samples), sum(s.decode_seconds for s in wave.samples)


def _speedup(ours: Any, theirs: Any) -> tuple[float | None, list[float] | None]:
    """The ratio of two rates, from (tokens, seconds) for each wave, and its 95% bootstrap interval."""

    def ratio(picks: Any) -> Any:
        a, b = ours[picks].sum(axis=-2), theirs[picks].sum(axis=-2)
        with np.errstate(divide="ignore", invalid="ignore"):
            return a[..., 0] / a[..., 1] / (b[..., 0] / b[..., 1])

    whole = float(ratio(np.arange(len(ours))))
    if not np.isfinite(whole):
        return None, None
    if len(ours) < 3:
        return whole, None
    resampled = ratio(np.random.default_rng(0).integers(0, len(ours), (2000, len(ours))))
    return whole, np.percentile(resampled[np.isfinite(resampled)], [2.5, 97.5]).tolist()


def _by_position(rounds: Sequence[Round]) -> list[Figures]:
    """A position is tested when the accepted path reached the one before it, and a token was proposed there."""
    reaches = [round_.accepted + _drafted_past_accepted(round_) for round_ in rounds]
    figures = []
    for position in range(1, 1 + max((max(round_.positions, default=0) for round_ in rounds), default=0)):
        tested = sum(reach >= position for reach in reaches)
        accepted = sum(r.accepted >= position for r in rounds)
        figures.append({"position": position, "tested": tested, "acceptance": _ratio(accepted, tested)})
    return figures


def _drafted_past_accepted(round_: Round) -> bool:
    last = max((index for index, node in enumerate(round_.nodes) if node.accepted), default=-1)
    return any(node.parent == last for node in round_.nodes)


def _per_round(rounds: Sequence[Round]) -> Figures:
    """Means over the rounds that verified a proposal. The tokens include the bonus token."""
    return {
        "tokens_per_round": _ratio(sum(r.accepted + 1 for r in rounds), len(rounds)),
        "nodes_per_round": _ratio(sum(r.drafted for r in rounds), len(rounds)),
    }


def _category(name: str, speculative: Sequence[Sample], plain: Sequence[Sample]) -> Figures:
    ours, theirs = ([sample for sample in samples if sample.category == name] for samples in (speculative, plain))
    each = [_ratio(_decode_rate([a]), _decode_rate([b])) for a, b in zip(ours, theirs, strict=True)]
    known = [value for value in each if value]
    rounds = [round_ for sample in ours for round_ in sample.rounds]
    return {
        "requests": len(ours),
        "speedup": _ratio(_decode_rate(ours), _decode_rate(theirs)),
        "speedup_range": [min(known), max(known)] if known else None,
        "acceptance": _ratio(sum(r.accepted for r in rounds), sum(r.drafted for r in rounds)),
        **_per_round(rounds),
    }


def print_report(report: Figures) -> None:
    headers = ("at once", "run", "first token ms\nmedian, p99", "ms a token\nmedian, p99", "decode\ntokens/s")
    runs = table(*headers, "total\ntokens/s", "speed-up over it\n(95% interval)")
    for level in report["levels"]:
        for name, run in level["runs"].items():
            times = [
                f"{format_number(run[k]['median'])}, {format_number(run[k]['p99'])}"
                for k in ("first_token_ms", "per_token_ms")
            ]
            rates = [format_number(run[f"{kind}_tokens_per_second"]) for kind in ("decode", "total")]
            speedup = format_speedup(run.get("speedup"), run.get("speedup_interval"))
            runs.add_row(str(level["concurrency"]), name, *times, *rates, speedup)
    first = report["levels"][0]
    categories = table("category", "requests", "accepted", "a round:\ndrafted, made", "speed-up (range)")
    for name, row in first["categories"].items():
        speedup = format_speedup(row["speedup"], row["speedup_range"])
        sizes = ", ".join(format_number(row.get(f"{kind}_per_round")) for kind in ("nodes", "tokens"))
        categories.add_row(name, str(row["requests"]), format_number(row["acceptance"], ".0%"), sizes, speedup)
    positions = table("draft position", "tested", "accepted")
    for row in first["acceptance_by_position"]:
        positions.add_row(str(row["position"]), str(row["tested"]), format_number(row["acceptance"], ".0%"))
    basis = "Speed-up is of decoding at 1 request at once, and of the total above that."
    print_all(runs, basis, f"\nAt {first['concurrency']} at once:", categories, positions)


def plot_report(report: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.8), layout="constrained")
    load, categories, positions = figure.subplots(1, 3)
    levels, first = report["levels"], report["levels"][0]
    width = 0.8 / len(first["runs"])
    for index, name in enumerate(first["runs"]):
        places = [n - 0.4 + width * (index + 0.5) for n in range(len(levels))]
        rates = [level["runs"][name]["total_tokens_per_second"] for level in levels]
        load.bar_label(load.bar(places, rates, width, label=plot_label(name)), fmt="%.1f")
    load.set_xticks(range(len(levels)), [str(level["concurrency"]) for level in levels])
    load.set(title="Throughput, prompts included", xlabel="requests at once", ylabel="tokens a second")
    load.margins(y=0.25)
    load.legend(frameon=False, ncols=2, loc="upper left")

    gains = {plot_label(name): row["speedup"] or 0 for name, row in first["categories"].items()}
    categories.bar_label(categories.barh(list(gains), list(gains.values())), fmt="%.2fx", padding=2)
    categories.axvline(1, color="black", linewidth=0.8)
    categories.margins(x=0.15)
    categories.invert_yaxis()
    categories.set(title=f"Decode speed-up, {first['concurrency']} at once", xlabel="times plain decoding")

    rows = [row for row in first["acceptance_by_position"] if row["tested"]]
    positions.bar([str(row["position"]) for row in rows], [row["acceptance"] for row in rows])
    positions.set(title="Acceptance", xlabel="draft position", ylabel="share of those tested", ylim=(0, 1))
    save_plot(figure, path)
