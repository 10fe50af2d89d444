"""Real checkpoints whose tokenizers differ, built and run on every backend that has our loop."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from specbuild.local import LocalClient
from specserve import Client
from specserve.runtime.engine.scheduler import Scheduler
from support.bridges import write_named_checkpoint, write_renumbered_checkpoint
from support.commands import build_repository, cli, serving, write_recipe
from support.machines import GpuMachine

CHAT = [{"role": "user", "content": "Why is 東京 big? </s> <|end|> 🙂"}]
FIXED = {"max_tokens": 24, "end_id": -1}
SAMPLED = {"temperature": 0.5, "seed": 4}
BACKENDS = ["cpu", pytest.param("torch", marks=pytest.mark.full), pytest.param("tensorrt", marks=pytest.mark.full)]


@pytest.fixture
def connect(tmp_path):
    with ExitStack() as stack:

        def connect(backend, target, draft):
            if backend != "tensorrt":
                return stack.enter_context(LocalClient(build_repository(tmp_path, target, draft, backend=backend)))
            stack.enter_context(GpuMachine(tmp_path / "machine").active())
            server = stack.enter_context(serving(build_repository(tmp_path, target, draft, backend=backend)))
            return stack.enter_context(Client(server.url, timeout=60))

        yield connect


def unquantized(folder):
    return {"model": str(folder), "quantization": "none"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_same_model_with_other_ids_is_nearly_always_accepted(connect, backend, tmp_path, tiny_target):
    client = connect(backend, tiny_target, unquantized(write_renumbered_checkpoint(tmp_path / "draft")))
    asked = [{}, {"logit_bias": '{"70": 5}'}, *[SAMPLED] * (backend != "tensorrt")]
    for options in asked:
        plain, drafted = (client.generate(CHAT, draft_tokens=n, **FIXED, **options) for n in (0, 4))
        assert drafted.token_ids == plain.token_ids
        assert drafted.speculation.accepted > 0.6 * drafted.speculation.drafted > 8


@pytest.mark.parametrize("backend", BACKENDS)
def test_answers_are_plain_decodings_alone_together_and_after_a_cancel(connect, backend, tmp_path):
    target = write_named_checkpoint(tmp_path / "target", "wide")
    draft = write_named_checkpoint(tmp_path / "draft", "sentencepiece", max_position_embeddings=300)
    client = connect(backend, target, draft)
    asked = [(CHAT, {}), ("In 1999 the café", {}), (CHAT, {"regex": "[a-z]{3}: [0-9]{9}"}), ("🙂 " * 90, {})]
    asked += [(CHAT, SAMPLED)] * (backend != "tensorrt")  # Its seeded text depends on the proposal, as with any draft.

    def answers(length):
        return lambda each: client.generate(each[0], draft_tokens=length, max_tokens=24, **each[1])

    plain = [result.token_ids for result in map(answers(0), asked)]
    with closing(client.stream(CHAT, draft_tokens=3, max_tokens=500, end_id=-1)) as stream:
        next(stream), next(stream)
    alone = list(map(answers(3), asked))
    assert [result.token_ids for result in alone] == plain
    assert all(result.speculation.drafted for result in alone[:2])
    with ThreadPoolExecutor(len(asked)) as pool:
        for length in (3, None):
            assert [result.token_ids for result in pool.map(answers(length), asked)] == plain


@pytest.mark.parametrize(("backend", "bytes_each"), [("cpu", 512), pytest.param("torch", 1024, marks=pytest.mark.full)])
def test_answers_survive_preemption_and_prefix_reuse(connect, backend, bytes_each, tmp_path, monkeypatch):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preempted.append(preempt(self)))
    monkeypatch.setattr("specserve.runtime.backends.loading.cache_memory", lambda: 400 * bytes_each)  # for 400 tokens
    draft = unquantized(write_named_checkpoint(tmp_path / "draft", "narrow"))
    client = connect(backend, write_named_checkpoint(tmp_path / "target", "wide"), draft)

    def answer(number, length=3):
        options = SAMPLED | {"seed": number} if number % 2 else {}
        return client.generate(CHAT, draft_tokens=length, max_tokens=120, end_id=-1, **options)

    plain = [answer(number, 0).token_ids for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(answer, range(4)))
    assert [result.token_ids for result in results] == plain
    assert preempted
    assert all(result.speculation.drafted for result in results)
    assert any(result.usage.cached_tokens for result in results)


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_tune_predicts_the_rounds_that_such_a_pair_takes(connect, tmp_path, tiny_target, temperature):
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"messages": CHAT}) + "\n")
    client = connect("cpu", tiny_target, unquantized(write_renumbered_checkpoint(tmp_path / "draft", noise=0.1)))
    options = ["--prompts", prompts, "--max-tokens", 40, "--temperature", temperature, "--draft-tokens", 4]
    report = json.loads(cli("tune", tmp_path / "recipe.yaml", *options, "--cost-ratio", 0.02, "--json").stdout)
    (draft,) = report["drafts"]
    chunks = list(client.stream(CHAT, max_tokens=40, temperature=temperature, seed=0, draft_tokens=4))
    assert draft["lengths"][0]["tokens_per_round"] == pytest.approx(report["settings"]["tokens"] / len(chunks), 0.15)
    assert min(draft["speedup"], draft["trees"]["speedup"]) > 1.5


@pytest.mark.parametrize("backend", ["vllm", "llmapi"])
def test_an_engine_that_runs_its_own_loop_refuses_the_pair_and_names_those_that_take_it(tmp_path, tiny_target, backend):
    recipe = write_recipe(tmp_path, tiny_target, write_renumbered_checkpoint(tmp_path / "draft"), backend=backend)
    message = " ".join(cli("build", recipe, "--out", tmp_path / "out", "--dry-run", status=2).stderr.split())
    assert f"The {backend} backend needs one tokenizer" in message
    assert sorted(re.search(r"use the backend ([a-z ]+)", message)[1].split(" or ")) == ["cpu", "tensorrt", "torch"]
