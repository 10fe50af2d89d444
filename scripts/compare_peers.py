"""The program behind `scripts/compare-peers`."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import psutil
import torch

from peers import Transformers, llama_contender, llama_cpp
from specbuild.pipeline import Build
from specbuild.recipe import parse_recipe
from specserve import Client
from specserve.bench.measure import WARM_UP, measure, specserve_contender, timed
from specserve.bench.prompts import BUILT_IN, Prompt, read_prompts, spread_evenly
from specserve.bench.report import PLAIN, SPECULATIVE, make_report, print_report, summarize
from specserve.launch.endpoints import Endpoints
from specserve.launch.server import Server
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment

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
@click.option("--quantization", default="int8", type=click.Choice(["int8", "none"]), help="The target's, on cpu.")
@click.option("--prompts", default=BUILT_IN, type=click.Path(exists=True, path_type=Path), show_default=False)
@click.option("--limit", type=int, help="Use this many of the prompts, spread evenly.")
@click.option("--max-tokens", default=64)
@click.option("--concurrency", default=1, help="Also the number of llama.cpp's slots.")
@click.option("--transformers/--no-transformers", default=True, help="With it: unquantized specserve, and int8's KL.")
@click.option("--llama-server", help="A native build of llama.cpp's server.")
@click.option("--gguf", nargs=2, metavar="TARGET DRAFT", help="The two models, at the precision to compare with.")
@click.option("--llama", multiple=True, default=list(LLAMA_SETTINGS), type=click.Choice(list(LLAMA_SETTINGS)))
@click.option("--against", multiple=True, nargs=2, metavar="NAME URL", help="A running fork of llama.cpp's server.")
@click.option("--release", metavar="URL", help="A running specserve server of another release, with the same models.")
@click.option("--save", type=click.Path(path_type=Path), help="Write the report as JSON.")
def main(target: str, draft: str, max_tokens: int, concurrency: int, save: Path | None, **given: Any) -> None:
    """Run the same prompts, greedy and with cold caches, on specserve and its peers in turn."""
    if bool(given["llama_server"]) != bool(given["gguf"]) or (given["transformers"] and concurrency > 1):
        raise click.UsageError("--llama-server goes with --gguf, and --concurrency with --no-transformers.")
    prompts = spread_evenly(read_prompts(given["prompts"]), given["limit"])
    options: dict[str, Any] = {"max_tokens": max_tokens, "reuse_prefix": False}
    with ExitStack() as stack:
        int8 = given["backend"] == "cpu" and given["quantization"] == "int8"
        server, client = serve(stack, target, "int8" if int8 else "none", draft, given["backend"])
        contenders = {
            SPECULATIVE: specserve_contender(client, **options),
            PLAIN: specserve_contender(client, draft_tokens=0, **options),
        }
        if given["transformers"] and int8:
            contenders["quantization: none"] = specserve_contender(serve(stack, target, "none", draft)[1], **options)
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
        if given["release"]:
            other = stack.enter_context(Client(given["release"]))
            contenders["other release"] = specserve_contender(other, **options)
            contenders["other release, plain"] = specserve_contender(other, draft_tokens=0, **options)
        for contender in contenders.values():
            timed(contender, WARM_UP)
        level = summarize(concurrency, measure(contenders, prompts, concurrency))
        extra = {"server_peak_gib": peak_memory(server) / 2**30}
        if given["transformers"] and int8:
            extra["int8_kl_divergence"] = divergence(server, client, reference, prompts, max_tokens)
    report = make_report({"target": target, "draft": draft, "prompts": len(prompts), **options, **extra}, [level])
    print_report(report)
    click.echo(", ".join(f"{name}: {value:.4f}" for name, value in extra.items()))
    if save:
        save.write_text(json.dumps(report, indent=2))


def serve(stack: ExitStack, target: str, quantization: str, draft: str, backend: str = "cpu") -> tuple[Server, Client]:
    models = {"target": {"model": target, "quantization": quantization}, "draft": {"model": draft}}
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    Build(parse_recipe({"backend": backend, **models})).run(folder)
    server = stack.enter_context(Server(folder, Endpoints(grpc_port=0, http_port=0, metrics_port=0)))
    server.wait_until_ready()
    return server, stack.enter_context(Client(server.endpoints.url("grpc")))


def peak_memory(server: Server) -> int:
    """The highest resident size of Triton and of its Python process, added."""
    triton = psutil.Process(server.process.pid)
    reports = (Path(f"/proc/{process.pid}/status").read_text() for process in [triton, *triton.children(True)])
    return sum(1024 * int(report.partition("VmHWM:")[2].split()[0]) for report in reports)


def divergence(server: Server, client: Client, reference: Transformers, prompts: Sequence[Prompt], count: int) -> float:
    """Mean KL(float32 || int8) over every position of the server's answers."""
    target = server.manifest.target
    engine = CpuRunner(server.root / target.path, target.max_seq_len, slots=1)
    values = []
    for prompt in prompts:
        answer = client.generate(prompt.messages, max_tokens=count).token_ids
        tokens, rows = reference.prompt_ids(prompt)["input_ids"][0].tolist() + answer, len(answer) + 1
        with torch.no_grad():
            exact = reference.model(torch.tensor([tokens]), logits_to_keep=rows).logits[0].log_softmax(-1)
        rounded = torch.tensor(engine.forward([Segment(0, 0, tokens, rows)])[0]).log_softmax(-1)
        values.append((exact.exp() * (exact - rounded)).sum(-1))
    return float(torch.cat(values).mean())


if __name__ == "__main__":
    main()
