"""A report as tables, and as a plot."""

from pathlib import Path

from ..cli.tables import gain, literal, print_all, save_plot, shown, table
from .report import Figures


def print_report(report: Figures) -> None:
    headers = ("at once", "run", "first token ms\nmedian, p99", "ms a token\nmedian, p99", "decode\ntokens/s")
    runs = table(*headers, "total\ntokens/s", "speed-up over it\n(95% interval)")
    for level in report["levels"]:
        for name, run in level["runs"].items():
            times = [f"{shown(run[k]['median'])}, {shown(run[k]['p99'])}" for k in ("first_token_ms", "per_token_ms")]
            rates = [shown(run[f"{kind}_tokens_per_second"]) for kind in ("decode", "total")]
            speedup = gain(run.get("speedup"), run.get("speedup_interval"))
            runs.add_row(str(level["concurrency"]), name, *times, *rates, speedup)
    first = report["levels"][0]
    categories = table("category", "requests", "accepted", "a round:\ndrafted, made", "speed-up (range)")
    for name, row in first["categories"].items():
        speedup = gain(row["speedup"], row["speedup_range"])
        sizes = ", ".join(shown(row.get(f"{kind}_per_round")) for kind in ("nodes", "tokens"))
        categories.add_row(name, str(row["requests"]), shown(row["acceptance"], ".0%"), sizes, speedup)
    positions = table("draft position", "tested", "accepted")
    for row in first["acceptance_by_position"]:
        positions.add_row(str(row["position"]), str(row["tested"]), shown(row["acceptance"], ".0%"))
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
        load.bar_label(load.bar(places, rates, width, label=literal(name)), fmt="%.1f")
    load.set_xticks(range(len(levels)), [str(level["concurrency"]) for level in levels])
    load.set(title="Throughput, prompts included", xlabel="requests at once", ylabel="tokens a second")
    load.margins(y=0.25)
    load.legend(frameon=False, ncols=2, loc="upper left")

    gains = {literal(name): row["speedup"] or 0 for name, row in first["categories"].items()}
    categories.bar_label(categories.barh(list(gains), list(gains.values())), fmt="%.2fx", padding=2)
    categories.axvline(1, color="black", linewidth=0.8)
    categories.margins(x=0.15)
    categories.invert_yaxis()
    categories.set(title=f"Decode speed-up, {first['concurrency']} at once", xlabel="times plain decoding")

    rows = [row for row in first["acceptance_by_position"] if row["tested"]]
    positions.bar([str(row["position"]) for row in rows], [row["acceptance"] for row in rows])
    positions.set(title="Acceptance", xlabel="draft position", ylabel="share of those tested", ylim=(0, 1))
    save_plot(figure, path)
