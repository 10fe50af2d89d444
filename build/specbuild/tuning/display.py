"""A tuning report as tables and words, and as a plot."""

from pathlib import Path

from specserve.cli.tables import format_number, format_speedup, plot_label, print_all, save_plot, table
from specserve.runtime.api.heads import HEAD_NAMES

from .costs import LOADS
from .prediction import WORTHWHILE, Figures, best_speedup

_SOURCES = {
    "measured": "Costs were measured on this machine, and extrapolated from 4 requests to higher loads.",
    "given": "Costs are those given, which say nothing of the load.",
    "estimated": "Costs are an ESTIMATE from the memory bandwidth and arithmetic of the {gpu}; nothing ran on one.",
}


def print_report(report: Figures) -> None:
    candidates = _candidates(report)
    summary = table(
        "source of drafts", "acceptance", "ms a step\ndraft, target", "best\nlength", "speed-up (range)", "gain ends at"
    )
    for row in sorted(candidates, key=best_speedup, reverse=True):
        steps = f"{row['draft_ms']:.1f}, {row['target_ms']:.1f}"
        speedup = format_speedup(row["speedup"], row["speedup_range"])
        summary.add_row(
            _named(row), format_number(row["acceptance"], ".0%"), steps, str(row["best_length"]), speedup, _end(row)
        )
    lengths = table("draft length", *(row["name"] for row in candidates))
    for rows in zip(*(row["lengths"] for row in candidates), strict=True):
        lengths.add_row(str(rows[0]["length"]), *(format_speedup(row["speedup"], row["speedup_range"]) for row in rows))
    source = _SOURCES[report["costs"]["source"]].format(**report["costs"])
    basis = f"Speed-up is of decoding, for one request at a fixed length. {source}"
    trees = [_trees(row) for row in candidates if row.get("trees")]
    print_all(summary, lengths, basis, *trees, "", _verdict(report), *report["advice"])


def plot_report(report: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    by_length, by_load = figure.subplots(1, 2, sharey=True)
    for row in _candidates(report):
        lengths, speedups, ranges = (
            [at[key] for at in row["lengths"]] for key in ("length", "speedup", "speedup_range")
        )
        (line,) = by_length.plot(lengths, speedups, marker="o", label=plot_label(row["name"]))
        by_length.fill_between(lengths, *zip(*ranges, strict=True), color=line.get_color(), alpha=0.15)
        if trees := row.get("trees"):
            by_length.axhline(trees["speedup"], color=line.get_color(), linestyle="--", label="the same, with trees")
        by_load.plot([at["requests"] for at in row["loads"]], [at["speedup"] for at in row["loads"]], marker="o")
    by_length.set(title="One request", xlabel="draft length", ylabel="predicted speed-up")
    by_length.legend(frameon=False)
    by_load.set_xlim(LOADS[0] / 1.3, LOADS[-1] * 1.3)  # With given costs, this plot has no data to set its range.
    by_load.set_xscale("log", base=2)
    by_load.set_xticks(LOADS, [str(load) for load in LOADS])
    by_load.set(title="Under load, at the best length", xlabel="requests at once")
    for axes in (by_length, by_load):
        axes.axhline(1, color="black", linewidth=0.8)
    figure.suptitle(_SOURCES[report["costs"]["source"]].format(**report["costs"]), fontsize=9)
    save_plot(figure, path)


def _candidates(report: Figures) -> list[Figures]:
    return [*report["drafts"], *filter(None, [report["lookup"]])]


def _named(row: Figures) -> str:
    method = HEAD_NAMES.get(row.get("method", ""))
    return f"{row['name']} ({method})" if method else str(row["name"])


def _trees(row: Figures) -> str:
    trees = row["trees"]
    return (
        f"With trees, which the server drafts by default, {row['name']} gives "
        f"{format_speedup(trees['speedup'], trees['speedup_range'])}: {trees['tokens_per_round']:.1f} tokens a round "
        f"from {trees['nodes_per_round']:.1f} nodes."
    )


def _end(row: Figures) -> str:
    if not row["loads"]:
        return "-"
    return f"{row['gain_ends_at']} at once" if row["gain_ends_at"] else f"over {LOADS[-1]} at once"


def _verdict(report: Figures) -> str:
    verdict, lookup = report["verdict"], report["lookup"]
    length = f"speculation.max_draft_tokens: {verdict['max_draft_tokens']}"
    if verdict["best_draft"]:
        best = next(row for row in report["drafts"] if row["name"] == verdict["best_draft"])
        return f"Yes: use {_named(best)} as the draft, with {length}."
    words = []
    if report["drafts"]:
        best = max(row["speedup"] for row in report["drafts"])
        words.append(
            f"No: no draft model will pay. The best predicts {best:.2f}x, "
            f"and it takes {WORTHWHILE}x with no loss in its range."
        )
    if verdict["lookup_pays"]:
        words.append(f"Prompt lookup alone would give {lookup['speedup']:.2f}x: leave `draft` out, with {length}.")
    elif lookup:
        words.append(f"Prompt lookup alone would not pay, at {lookup['speedup']:.2f}x.")
    return " ".join(words)
