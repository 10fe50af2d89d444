"""The real thing, wherever TensorRT-LLM and a GPU exist: `pytest -m gpu`."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from scipy.stats import chi2_contingency

from specserve import Client
from specserve.machine.nvml import visible_gpus
from specserve.machine.packages import tensorrt_llm_version
from specserve.runtime.backends.tensorrt.hosting import has_engines
from support.agreement import assert_is_the_targets_answer
from support.commands import build_repository, cli, serving

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not (tensorrt_llm_version() and visible_gpus()), reason="needs TensorRT-LLM and a GPU"),
]
PAIR = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France? Describe it briefly."}]
PATTERN = r"[0-9]{3}: [A-Z][a-z]{2,12}\."


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    if not has_engines(tensorrt_llm_version()):
        pytest.skip("this TensorRT-LLM builds no engines")
    repository = build_repository(
        tmp_path_factory.mktemp("gpu"), *PAIR, backend="tensorrt", limits={"max_seq_len": 1024}
    )
    with serving(repository) as server, Client(server.url) as client:
        yield client


@pytest.mark.parametrize("options", [{}, {"frequency_penalty": 1.0}])
def test_greedy_speculation_agrees_with_the_target_alone(client, options):
    plain = client.generate(CHAT, max_tokens=48, draft_tokens=0, **options)
    assert "Paris" in plain.text
    with ThreadPoolExecutor(4) as pool:
        replies = list(
            pool.map(lambda k: client.generate(CHAT, max_tokens=48, draft_tokens=k, **options), (1, 3, 8, None))
        )
    for reply in replies:
        assert options or reply.speculation.accepted  # A penalty leaves nothing to gain from drafts.
        assert_is_the_targets_answer(client, CHAT, reply.token_ids, 48, **options)


@pytest.mark.parametrize("top_p", [1, 0.7])
def test_sampling_has_the_same_distribution_with_and_without_speculation(client, top_p):
    def sample(seed):
        options = {"max_tokens": 3, "end_id": -1, "temperature": 1, "top_k": 3, "draft_tokens": 2 * (seed % 2)}
        return tuple(client.generate("My favourite animal is", seed=seed, top_p=top_p, **options).token_ids)

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(sample, range(2000)))
    common = [answer for answer in set(answers) if answers.count(answer) >= 20]
    assert chi2_contingency([[answers[side::2].count(answer) for answer in common] for side in (0, 1)]).pvalue > 1e-3


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"presence_penalty": 1, "penalize_prompt": False}])
def test_the_engine_takes_a_grammars_mask_and_a_bias(client, options):
    assert re.fullmatch(PATTERN, client.generate(CHAT, regex=PATTERN, **options).text)
    assert client.generate(CHAT, logit_bias='{"100": 100}', max_tokens=8, **options).token_ids == [100] * 8


def test_what_sampling_adds_to_a_round(client, capsys):
    """Without top_k, the engine sorts the vocabulary for each verified row. This prints what that costs."""
    kinds = {"greedy": {}, "top_k": {"temperature": 1, "top_k": 40}, "top_p alone": {"temperature": 1, "top_p": 0.9}}
    for name, options in kinds.items():
        stream = client.stream(CHAT, max_tokens=512, end_id=-1, draft_tokens=4, **options)
        times = [time.perf_counter() for _ in stream]
        assert len(times) > 512 // 5 - 10
        with capsys.disabled():
            print(f"\n{name}: {1000 * (times[-1] - times[0]) / (len(times) - 1):.2f} ms for a round of four drafts")


def test_the_engines_take_a_cache_salt(client):
    reply = client.generate(CHAT, max_tokens=48, cache_salt="ann")
    assert reply.speculation.accepted
    assert_is_the_targets_answer(client, CHAT, reply.token_ids, 48)


def test_the_llmapi_backend_passes_verify_against_its_target_alone(tmp_path):
    keys = {"backend": "llmapi", "limits": {"max_seq_len": 1024}}
    speculative = build_repository(tmp_path / "speculative", *PAIR, **keys)
    plain = build_repository(tmp_path / "plain", PAIR[0], speculation={"prompt_lookup": False}, **keys)
    with serving(speculative) as server, serving(plain) as baseline, Client(server.url) as client:
        reply = client.generate(CHAT, max_tokens=48)
        assert "Paris" in reply.text
        assert reply.speculation.accepted
        assert re.fullmatch(PATTERN, client.generate(CHAT, regex=PATTERN).text)
        cli("verify", "--url", server.url, "--baseline-url", baseline.url)
