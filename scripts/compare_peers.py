"""The program behind `scripts/compare-peers`."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import psutil
from matplotlib.figure import Figure

from peers import Transformers, llama_contender, llama_cpp
from specbuild.pipeline import Build
from specbuild.recipe import parse_recipe
from specserve import Client
from specserve.bench.measure import WARM_UP, measure, specserve_contender, timed
from specserve.bench.prompts import BUILT_IN, read_prompts, spread_evenly
from specserve.bench.report import PLAIN, SPECULATIVE, Figures, make_report, summarize
from specserve.cli.tables import format_number, format_speedup, plot_label, save_plot
from specserve.launch.endpoints import Endpoints
from specserve.launch.server import Server

LLAMA_SETTINGS = {
    "plain": "-fa off",
    "flash": "-fa on",
    "draft": "-fa off --spec-type draft-simple -md {draft} --spec-draft-n-max 3",
    "draft-confident": "-fa off --spec-type draft-simple -md {draft} --spec-draft-n-max 8 --spec-draft-p-min 0.6",
    "ngram": "-fa off --spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8",
}


@click.command(context_settings={"show_default": True})
@click.option("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--backend", default="cpu", type=click.Choice(["cpu", "torch"]), help="torch computes in float32.")
@click.option("--quantization", multiple=True, default=["int8", "int4"], help="The target's, on cpu.")
@click.option("--max-seq-len", default=4096)
@click.option("--prompts", default=BUILT_IN, type=click.Path(exists=True, path_type=Path), show_default=False)
@click.option("--limit", type=int, help="Use this many of the prompts, spread evenly.")
@click.option("--max-tokens", default=64)
@click.option("--concurrency", default=1, help="Also the number of llama.cpp's slots.")
@click.option("--transformers/--no-transformers", default=True, help="In float32, plain and assisted.")
@click.option("--llama-server", help="A native build of llama.cpp's server.")
@click.option("--gguf", nargs=2, metavar="TARGET DRAFT", help="The two models, at the precision to compare with.")
@click.option("--llama", multiple=True, default=list(LLAMA_SETTINGS), type=click.Choice(list(LLAMA_SETTINGS)))
@click.option("--against", multiple=True, nargs=2, metavar="NAME URL", help="A running fork of llama.cpp's server.")
@click.option("--plot", type=click.Path(path_type=Path), help="Draw the speed of each contender that --kl names.")
@click.option("--kl", multiple=True, type=(str, float), metavar="NAME KL", help="From tests/benchmarks/quality.py.")
@click.option("--save", type=click.Path(path_type=Path), help="Write the report as JSON.")
def main(target: str, draft: str, max_tokens: int, concurrency: int, save: Path | None, **given: Any) -> None:
    """Run the same prompts, greedy and with cold caches, on specserve and its peers in turn."""
    if bool(given["llama_server"]) != bool(given["gguf"]) or (given["transformers"] and concurrency > 1):
        raise click.UsageError("--llama-server goes with --gguf, and --concurrency with --no-transformers.")
    prompts = spread_evenly(read_prompts(given["prompts"]), given["limit"])
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": 0, "reuse_prefix": False}
    with ExitStack() as stack:
        contenders, servers = {}, {}
        for quantization in given["quantization"] if given["backend"] == "cpu" else ["none"]:
            models = {"target": {"model": target, "quantization": quantization}, "draft": {"model": draft}}
            recipe = {"backend": given["backend"], **models, "limits": {"max_seq_len": given["max_seq_len"]}}
            name = f"specserve {quantization}"
            servers[name], client = serve(stack, recipe)
            contenders[name] = specserve_contender(client, **options)
            contenders[f"{name}, plain"] = specserve_contender(client, draft_tokens=0, **options)
        if given["transformers"]:
            reference = Transformers(target, draft, max_tokens)
            contenders["transformers plain"] = reference.contender(assisted=False)
            contenders["transformers assisted"] = reference.contender(assisted=True)
        for name in given["llama"] if given["llama_server"] else ():
            flags = LLAMA_SETTINGS[name].format(draft=json.dumps(given["gguf"][1]))
            peer = llama_cpp(given["llama_server"], given["gguf"][0], flags, concurrency, max_tokens)
            contenders[f"llama.cpp {name}"] = stack.enter_context(peer)
        for name, url in given["against"]:
            contenders[name] = llama_contender(url, max_tokens)
        for contender in contenders.values():
            timed(contender, WARM_UP)
        waves = measure(contenders, prompts, concurrency)
        peaks = {name: peak_memory(server) / 2**30 for name, server in servers.items()}
    # Each of our servers gets a level of its own, in which it is compared with every other contender.
    levels = {
        ours: summarize(concurrency, waves | {SPECULATIVE: waves[ours], PLAIN: waves[f"{ours}, plain"]})
        for ours in servers
    }
    for ours, level in levels.items():
        print_comparison(ours, level, list(waves))
        click.echo(f"Peak memory: {peaks[ours]:.2f} GiB\n")
    if given["plot"]:
        plot(next(iter(levels.values()))["runs"], dict(given["kl"]), given["plot"])
    if save:
        settings = {"target": target, "draft": draft, "prompts": len(prompts), **options, "server_peak_gib": peaks}
        save.write_text(json.dumps(make_report(settings, list(levels.values())), indent=2))


def print_comparison(ours: str, level: Figures, names: Sequence[str]) -> None:
    """A whole request's rate counts its prefill too. With several at once, so does the speed-up with its interval."""
    click.echo(
        f"{ours}: {level['tokens_per_round'] or 0:.1f} tokens a round, of {level['nodes_per_round'] or 0:.1f} drafted"
    )
    click.echo("| Server | Decoding | First token | Whole requests | Our speed-up | Our speed-up, whole requests |")
    for name in names:
        run = level["runs"][name]
        whole = level["runs"][ours]["total_tokens_per_second"] / run["total_tokens_per_second"]
        rates = (format_number(run[f"{kind}_tokens_per_second"]) for kind in ("decode", "total"))
        times = f" | {run['first_token_ms']['mean'] / 1000:.2f} s | ".join(rates)
        click.echo(f"| {name} | {times} | {format_speedup(run['speedup'], run['speedup_interval'])} | {whole:.2f}x |")


def plot(runs: Mapping[str, Figures], divergences: Mapping[str, float], path: Path) -> None:
    """Each point is the best of the contenders whose names start with its own."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (kind, title) in zip(
        figure.subplots(1, 2), {"decode": "Decoding", "total": "Whole requests"}.items(), strict=True
    ):
        for name, divergence in divergences.items():
            rate = max(run[f"{kind}_tokens_per_second"] for key, run in runs.items() if key.startswith(name))
            axes.scatter(divergence, rate, color="tab:blue" if name.startswith("specserve") else "tab:gray")
            axes.annotate(plot_label(name), (divergence, rate), xytext=(6, -3), textcoords="offset points", fontsize=9)
        axes.set(
            title=title, xscale="log", xlabel="KL divergence from float32 (lower is better)", ylabel="tokens a second"
        )
        axes.set(xlim=(None, 5 * axes.get_xlim()[1]), ylim=(0, None))
    save_plot(figure, path)


def serve(stack: ExitStack, recipe: dict[str, Any]) -> tuple[Server, Client]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    Build(parse_recipe(recipe)).run(folder)
    server = stack.enter_context(Server(folder, Endpoints(grpc_port=0, http_port=0, metrics_port=0)))
    server.wait_until_ready()
    return server, stack.enter_context(Client(server.endpoints.url("grpc")))


def peak_memory(server: Server) -> int:
    """The highest resident size of Triton and of its Python process, added."""
    triton = psutil.Process(server.process.pid)
    reports = (Path(f"/proc/{process.pid}/status").read_text() for process in [triton, *triton.children(True)])
    return sum(1024 * int(report.partition("VmHWM:")[2].split()[0]) for report in reports)


if __name__ == "__main__":
    main()
