"""Uses release 0.1.0 as a user would, and writes down what it does. It runs beside that release's source."""

import os
import re
from pathlib import Path

import specserve
from compatibility.deployment import GREEDY, SECRET, deployed, gpu_machine, run_app
from compatibility.pins import reports
from compatibility.pins.command_line import describe_commands
from compatibility.pins.launch import launch_words
from compatibility.pins.recipe_keys import describe_keys
from compatibility.pins.triton import describe_metrics, describe_model
from compatibility.recording.gateway import record_fields, record_routes
from compatibility.recording.recipes import BACKENDS, write_recipes
from compatibility.recording.writing import WORK, answers, record_reports, write
from compatibility.release import FIRST
from specbuild import LocalClient
from support.checkpoints import write_checkpoint
from support.commands import cli, serving

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


def steady_prompts():
    """Prompts whose answers are the same in int8 and in float32, so that no other CPU's rounding will change them."""
    texts = [f"Story {number}: once upon a time" for number in range(60)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    with LocalClient(WORK / "repositories/cpu") as rounded, LocalClient(WORK / "repositories/torch") as exact:

        def is_steady(prompt):
            return rounded.generate(prompt, **GREEDY).token_ids == exact.generate(prompt, **GREEDY).token_ids

        return [next(filter(is_steady, texts)), next(filter(is_steady, chats))]


def record_repositories():
    repositories = {backend: WORK / "repositories" / backend for backend in BACKENDS}
    cli("build", WORK / "recipes/cpu.yaml", "--out", repositories["cpu"])
    cli("build", WORK / "recipes/torch.yaml", "--out", repositories["torch"])
    cli("engines", WORK / "recipes/cpu.yaml", "--out", WORK / "engines/cpu")
    prompts, served = steady_prompts(), {}
    with LocalClient(repositories["torch"]) as client:
        served["torch"] = answers(client, prompts)
    with gpu_machine(WORK / "machine", WORK / "source"):
        for backend in ("tensorrt", "llmapi"):
            cli("build", WORK / f"recipes/{backend}.yaml", "--out", repositories[backend])
        cli("engines", WORK / "recipes/tensorrt.yaml", "--out", WORK / "engines/tensorrt")
        write("launch", {backend: launch_words(folder) for backend, folder in repositories.items()})
        for backend in ("cpu", "tensorrt"):
            with serving(repositories[backend]) as server, specserve.Client(server.url) as client:
                served[backend] = answers(client, prompts)
    write("answers", served)
    write("cache", {entry["key"]: entry for entry in reports.report(["cache"])["entries"]})
    return prompts


def record_server(prompt):
    with deployed(WORK / "deployment", WORK / "models") as server:
        write("tensors", describe_model(server, SECRET))
        write("metrics", describe_metrics(server, SECRET))
        write("gateway-routes", record_routes(server.address("OpenAI")))
        write("gateway-fields", record_fields(server.address("OpenAI")))
        os.environ |= {"SPECSERVE_URL": server.url, "SPECSERVE_SECRET": SECRET}
        for name, command in reports.WITH_SERVER.items():
            write(f"reports/{name}", reports.report(command))
        write("app", run_app(WORK / "source", server, prompt))


def record_variables():
    sources = [path for folder in ("build", "serve") for path in sorted((WORK / "source" / folder).rglob("*.py"))]
    found = {}
    for path in sources:
        for name in re.findall(r'"(_?SPECSERVE_[A-Z_]+)"', path.read_text()):
            found.setdefault(name, str(path.relative_to(WORK / "source")))
    write("variables", dict(sorted(found.items())))


def main():
    assert specserve.__version__ == FIRST
    assert Path(specserve.__file__).is_relative_to(WORK)
    write("commands", describe_commands())
    write("recipe-keys", describe_keys())
    record_variables()
    write_checkpoint(WORK / "models/target", **SMALL)
    write_checkpoint(WORK / "models/draft", noise=0.15, **SMALL)
    write("recipes", write_recipes(WORK / "recipes"))
    prompts = record_repositories()
    record_reports()
    record_server(prompts[0])


if __name__ == "__main__":
    main()
