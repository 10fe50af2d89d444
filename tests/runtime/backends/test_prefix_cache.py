"""The prefix cache and its memory limits on the real runners, loaded as a server loads them."""

import asyncio
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from specserve import ContextLengthExceeded, SpecserveError
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.api.options import Options
from specserve.runtime.backends import loading
from support.commands import build_repository
from support.transformers_models import write_model

LIMITS = {"max_seq_len": 1536, "max_batch_size": 8}


def text(seed, length):
    return "".join(chr(97 + (seed + index * index + index // 7 * seed) % 26) for index in range(length))


@pytest.fixture(scope="module", params=["cpu", "torch"])
def repository(request, tmp_path_factory, tiny_target, tiny_draft):
    folder = tmp_path_factory.mktemp("prefixes")
    return build_repository(folder, tiny_target, tiny_draft, backend=request.param, limits=LIMITS)


class Loaded:
    def __init__(self, root):
        self.usage = {}
        self.generator = loading.load_generator(root, Manifest.read(root), None, on_cache=self.usage.__setitem__)
        self.close = self.generator.close

    async def _ask(self, prompt, max_tokens=4, **options):
        options = Options(max_tokens, end_id=-1, logprobs=0, **options)
        prepared = self.generator.prepare(prompt, options)
        chunks = [chunk async for chunk in self.generator.answer(prepared)]
        return chunks[-1].usage.cached_tokens, [each.logprob for chunk in chunks for each in chunk.logprobs or ()]

    def ask(self, *prompts, **options):
        """For prompts that arrive together: their cached tokens, and all their answers' log probabilities."""

        async def together():
            return await asyncio.gather(*(self._ask(prompt, **options) for prompt in prompts))

        cached, logprobs = zip(*asyncio.run(together()), strict=True)
        return list(cached), [each for answer in logprobs for each in answer]

    def fresh(self, *prompts, **options):
        """What those log probabilities are with nothing cached. On `cpu` they must be the same bits."""
        found = [
            each for prompt in prompts for each in self.ask(prompt, reuse_prefix=False, cache_salt="x", **options)[1]
        ]
        return found if self.generator.exact else pytest.approx(found, abs=1e-3)


def with_room_for(tokens, repository, monkeypatch):
    with closing(Loaded(repository)) as ample:
        each = sum(usage.__self__._runner.kv_bytes_per_token for usage in ample.usage.values())
    monkeypatch.setattr(loading, "cache_memory", lambda: tokens * each)
    return closing(Loaded(repository))


def test_twelve_chats_on_eight_slots_keep_their_history_and_their_answers(repository):
    chats = [text(0, 100) + chr(65 + number) + text(number, 299) for number in range(12)]
    with closing(Loaded(repository)) as model:
        assert [model.ask(chat)[0] for chat in chats] == [[0]] + [[100]] * 11
        chats = [chat + "?" * 50 for chat in chats]
        cached, logprobs = model.ask("Hello", *chats)
        assert all(400 <= each < 404 for each in cached[1:])
        assert logprobs == model.fresh("Hello", *chats)
        assert model.usage["target"]().capacity >= 8 * 1536


def test_eight_callers_with_one_document_prefill_it_once(repository):
    prompts = [text(1, 1000) + str(number) for number in range(8)]
    with closing(Loaded(repository)) as model:
        cached, logprobs = model.ask(*prompts)
        assert (sorted(cached)[0], [each >= 992 for each in sorted(cached)[1:]]) == (0, [True] * 7)
        assert logprobs == model.fresh(*prompts)


def test_with_little_memory_requests_wait_or_are_preempted_and_get_the_same_answers(repository, monkeypatch):
    prompts = [text(seed, 100) for seed in range(1, 6)]
    with with_room_for(640, repository, monkeypatch) as model:
        assert model.usage["target"]().capacity == 640
        assert model.ask(*prompts, max_tokens=70)[1] == model.fresh(*prompts, max_tokens=70)
        with pytest.raises(ContextLengthExceeded):
            model.ask(text(0, 700))


def test_with_almost_no_memory_it_says_so_instead_of_serving(repository, monkeypatch):
    with pytest.raises(SpecserveError, match=r"KV cache of only \d+ tokens, but limits.max_seq_len is 1536"):
        with_room_for(128, repository, monkeypatch)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_chats_of_a_model_with_a_large_kv_cache_stay_cached_within_the_memory_allowed(tmp_path, monkeypatch, backend):
    """A token takes 192 KiB in 16 bits, as in SmolLM2-1.7B."""
    shape = {"num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64}
    write_model(target := tmp_path / "model", "llama", intermediate_size=32, **shape)
    root = build_repository(tmp_path, target, backend=backend, limits={"max_seq_len": 1024, "max_batch_size": 8})
    allowed, length = 400 * 2**20, {"cpu": 750, "torch": 375}[backend]  # On a CPU, torch computes in 32 bits.
    monkeypatch.setattr(loading, "cache_memory", lambda: allowed)
    with closing(Loaded(root)) as model:
        before = psutil.Process().memory_info().rss
        found = [model.ask(letter * (length + more), max_tokens=1)[0] for more in (0, 20) for letter in "ab"]
        assert found == [[0], [0], [length], [length]]
        model.ask(*(letter * length for letter in "cdae"), max_tokens=1)
        assert psutil.Process().memory_info().rss - before < 1.25 * allowed


@pytest.mark.parametrize(("spare_mib", "works"), [(2048, True), (0, False)])
def test_under_a_limit_on_address_space_it_serves_or_names_the_limit(tmp_path, tiny_target, spare_mib, works):
    root = build_repository(tmp_path, tiny_target, limits={"max_seq_len": 32768, "max_batch_size": 1024})
    program = f"""
import pathlib, psutil, resource
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.cpu import loading as imported_before_the_limit
from specserve.runtime.backends.loading import load_generator, load_runner
root = pathlib.Path({str(root)!r})
manifest = Manifest.read(root)
kernels = load_runner("cpu", root / manifest.target.path, manifest.target, 1)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + {spare_mib} * 2**20, -1))
if {works}:
    load_generator(root, manifest, None, on_cache=lambda role, usage: print(usage().capacity))
else:
    load_runner("cpu", root / manifest.target.path, manifest.target, 1024)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if works:
        assert 32768 < int(done.stdout) < 1024 * 32768
    else:
        assert "more memory than this process may use" in done.stderr.splitlines()[-1]
        assert "damaged" not in done.stderr.splitlines()[-1]
