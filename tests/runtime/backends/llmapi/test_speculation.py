"""Heads, lookup and backing off on each release, with the stand-in imported into this process."""

import asyncio
import threading
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

from specserve import UnsupportedOption
from specserve.runtime.api.manifest import RepositoryError
from specserve.runtime.api.options import Options
from specserve.runtime.api.tokens import TokenRequest
from support.llmapi_heads import MTP, QWEN2, write_head

OURS = "specserve.runtime.backends.llmapi"
BUSY = {"limits": {"max_batch_size": 64}}
WINDOWS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}


def stream(source, tokens=10, **options):
    return source.generate(TokenRequest([5, 6, 7, 5, 6], Options(**options), tokens, frozenset(), 0))


async def collected(chunks):
    return [chunk async for chunk in chunks]


def answer(source, **options):
    return [token for chunk in asyncio.run(collected(stream(source, **options))) for token in chunk.tokens]


def drafted(source, beside=0):
    """The lengths of a request's drafts while so many others run."""

    async def measure():
        others = [stream(source, 4000) for _ in range(beside)]
        await asyncio.gather(*map(anext, others))
        try:
            return {chunk.round.drafted for chunk in await collected(stream(source)) if chunk.round}
        finally:
            for other in others:
                await other.aclose()
            for thread in (each for each in threading.enumerate() if each.name == "LLM step"):
                thread.join()  # They must end before their event loop does.

    return asyncio.run(measure())


def assert_refused(source, name, message, **options):
    with pytest.raises(UnsupportedOption, match=f"^{name} .*{message}") as caught:
        answer(source, **options)
    assert caught.value.param == name


@pytest.mark.parametrize("layout", ["original", "speculators"])
@pytest.mark.parametrize(("version", "kind"), [("1.2.1", "Eagle"), ("1.4.0", "Eagle3")])
def test_upstream_reads_an_eagle_head_of_either_layout_as_it_was_trained(load, tmp_path, version, kind, layout):
    source, given = load(version, write_head(tmp_path / "head", "eagle3", layout))
    assert (given["kind"], given["overlap"], given["kv"].get("enable_block_reuse")) == (kind, True, None)
    # With no taps named, both mean their own default, which upstream gives as 1, 8 // 2 - 1 and 8 - 4.
    assert given["head"] == {
        "taps": [1, 3, 4],
        "flags": [],
        "rope_theta": 500,
        "rope_scaling": None,
        "positions": 32768,
    }
    assert given["speculation"].get("sa_config") == ({"enable_global_pool": False} if kind == "Eagle3" else None)
    assert drafted(source) == {3}
    assert answer(source, temperature=50) != answer(source)


@pytest.mark.parametrize(
    ("version", "flags", "layers"),
    [
        ("1.2.1", ["norm_output"], {"num_hidden_layers": 2}),
        ("1.4.0", ["norm_before_fc", "norm_output"], {"num_hidden_layers": 2, "num_key_value_heads": 4}),
        ("1.4.0", ["fc_norm"], {"hidden_size": 32, "head_dim": 8}),
    ],
)
def test_flags_further_layers_and_other_widths_reach_upstream(load, tmp_path, version, flags, layers):
    own = dict.fromkeys(flags, True) | {"eagle_aux_hidden_state_layer_ids": [1, 2, 7], "target_hidden_size": 64}
    head = write_head(tmp_path / "head", "eagle3", "speculators", layers, **own)
    _, given = load(version, head, speculation={"prompt_lookup": False})
    assert (given["head"]["flags"], given["head"]["taps"]) == (flags, [0, 1, 6])
    assert "sa_config" not in given["speculation"]


def test_a_pickled_head_loads(load, tmp_path):
    torch = pytest.importorskip("torch")
    weights = write_head(tmp_path / "head", "eagle3") / "model.safetensors"
    torch.save({k: torch.tensor(v) for k, v in load_file(weights).items()}, weights.with_name("pytorch_model.bin"))
    weights.unlink()
    assert load("1.2.1", weights.parent)[1]["head"]["rope_theta"] == 500


@pytest.mark.parametrize(
    ("layout", "layers", "own", "windows"),
    [
        ("original", {}, {}, [None]),
        ("speculators", WINDOWS, {}, [64, None]),
        ("speculators", WINDOWS | {"sliding_window": 4096}, {"sliding_window_non_causal": True}, [None, None]),
    ],
)
def test_dflash_drafts_its_block_and_no_more(load, tmp_path, layout, layers, own, windows):
    head = write_head(tmp_path / "head", "dflash", layout, layers, **own)
    source, given = load("1.4.0", head, speculation={"max_draft_tokens": 9})
    assert given["kind"] == "DFlash"
    assert [given["head"][key] for key in ("taps", "mask_token_id", "causal_windows")] == [[0, 2, 5], 260, windows]
    assert drafted(source) == {5}


@pytest.mark.parametrize(("layout", "length"), [("original", None), ("speculators", 2)])
def test_dspark_keeps_its_markov_head_and_drafts_a_block_of_the_recipes_length(load, tmp_path, layout, length):
    head = write_head(tmp_path / "head", "dspark", layout, sample_from_anchor=True)
    source, given = load("1.4.0rc1", head, speculation={"max_draft_tokens": length} if length else {})
    read = [given["head"][key] for key in ("taps", "mask_token_id", "markov_rank", "shift_label")]
    assert (given["kind"], read) == ("DSpark", [[0, 2, 5], 260, 8, True])
    assert drafted(source) == {length or 6}


@pytest.mark.parametrize(("version", "layers", "length"), [("1.2.1", 1, 3), ("1.4.0", 1, 3), ("1.4.0", 2, 2)])
def test_mtp_gets_its_length_in_the_field_that_the_release_reads(load, version, layers, length):
    source, given = load(version, {"method": "mtp"}, MTP | {"num_nextn_predict_layers": layers})
    assert (given["kind"], source._llm.args.speculative_config.max_draft_len) == ("MTP", length)
    assert drafted(source) == {length}


def test_a_release_that_lacks_what_the_head_needs_says_so_as_it_loads(load, tmp_path):
    with pytest.raises(RepositoryError, match=r"head needs DFlash, which TensorRT-LLM 1\.2\.1 lacks"):
        load("1.2.1", write_head(tmp_path / "head", "dflash"), built_on="1.4.0")


def test_what_the_sampler_of_one_engine_would_ignore_on_1_2_is_refused(load, tmp_path):
    source, _ = load("1.2.1", write_head(tmp_path / "head", "eagle3"))
    assert_refused(source, "logprobs", "while it speculates", logprobs=1)
    assert_refused(source, "min_p", "this TensorRT-LLM", min_p=0.5, temperature=1)
    assert_refused(source, "repetition_penalty", "this TensorRT-LLM", repetition_penalty=2)


@pytest.mark.parametrize(("version", "fault"), [("1.2.1+greedy-heads", "greedily"), ("1.2.1", "same random numbers")])
def test_a_release_that_cannot_sample_beside_a_head_takes_only_greedy_requests(load, machine, tmp_path, version, fault):
    if "random" in fault:
        (package := machine.folder / "site/tensorrt_llm/_torch").mkdir(parents=True)
        (package / "models").mkdir()
        (package / "speculative").mkdir()
        host = '@register_auto_model("LlamaForCausalLM")\nclass Llama(SpecDecOneEngineForCausalLM): ...\n'
        (package / "models/llama.py").write_text(host)
        (package / "speculative/interface.py").write_text("self.seed = 0\n")
    source, _ = load(version, write_head(tmp_path / "head", "eagle3"))
    assert_refused(source, "temperature", fault, temperature=1)
    assert len(answer(source)) == 10


@pytest.mark.parametrize(
    ("version", "target", "kind"), [("1.3.0", None, "SA"), ("1.3.0", QWEN2, "NGram"), ("2.0.0", QWEN2, None)]
)
def test_lookup_takes_the_suffix_automaton_where_the_target_can_run_it(load, caplog, version, target, kind):
    source, given = load(version, target=target)
    assert (given["kind"], bool(drafted(source))) == (kind, bool(kind))
    assert ("Prompt lookup is off" in caplog.text) == (kind is None)


@pytest.mark.parametrize(
    ("length", "batch", "schedule"),
    [
        (8, 28, {}),
        (8, 29, {28: 8, 29: 4}),
        (15, 1024, {16: 15, 32: 7, 64: 3, 128: 1}),
        (1, 200, {128: 1}),
    ],
)
def test_a_draft_is_halved_whenever_a_step_would_grow_too_large(standin, length, batch, schedule):
    assert standin("1.4.0", f"{OURS}.speculation").draft_schedule(length, batch, 256) == schedule


def with_budget(tokens):
    def change(manifest):
        settings = {key: value for key, value in manifest.target.settings.items() if key != "verified_tokens"}
        settings |= {"verified_tokens": tokens} if tokens else {}
        return replace(manifest, target=replace(manifest.target, settings=settings))

    return change


@pytest.mark.parametrize(
    ("version", "method", "loaded"),
    [
        ("1.4.0", "eagle3", [{1}, set()]),
        ("1.4.0", "model", [{1}, set()]),
        ("1.4.0", None, [{1}, set()]),
        ("1.2.1", None, [set()]),
        ("1.2.1", "eagle3", [{3}]),
        ("1.2.1", "model", [{3}]),
    ],
)
def test_drafts_shrink_under_load_where_upstream_can_do_that_and_are_counted_so(
    load, tmp_path, tiny_draft, version, method, loaded
):
    draft = write_head(tmp_path / "head", method) if method == "eagle3" else method and tiny_draft
    source, _ = load(version, draft, change=with_budget(4), speculation={"max_draft_tokens": 3})
    assert [drafted(source, beside) for beside in range(len(loaded) + 1)] == [{3}, *loaded]
    assert answer(source, draft_tokens=3)
    assert_refused(source, "draft_tokens", "every request" if loaded == [{3}] else "fewer under load", draft_tokens=2)


def test_a_large_batch_backs_off_unless_its_repository_is_older_than_that(load):
    assert load("1.4.0", **BUSY)[1]["speculation"]["draft_len_schedule"] == {"28": 8, "51": 4, "64": 2}
    assert not load("1.4.0", change=with_budget(None), **BUSY)[1]["speculation"].get("draft_len_schedule")


@pytest.mark.parametrize(
    ("version", "name", "fields", "complaint"),
    [
        ("1.2.1", "Eagle", {"speculative_model": "/head", "sa_config": None}, "not permitted"),
        ("1.2.1", "Eagle", {}, "speculative_model"),
        ("1.2.1", "MTP", {"enable_penalty": True}, "not permitted"),
        ("1.2.1", "NGram", {"draft_len_schedule": {4: 3}}, "batch_size=1"),
        ("1.2.1", "DraftTarget", {"acceptance_rate_threshold": 0.1}, "not permitted"),
        ("1.4.0", "Eagle3", {"eagle3_one_model": True}, "not permitted"),
        ("1.4.0", "MTP", {"draft_len_schedule": {4: 2}}, "start at max_draft_len"),
        ("1.4.0", "MTP", {"sa_config": True}, "wrong type"),
        ("1.4.0", "DFlash", {"speculative_model": "/head", "sa_config": None}, "not permitted"),
        ("1.4.0", "SA", {"max_concurrency": 4, "draft_len_schedule": {4: 3}}, "mutually exclusive"),
        ("1.4.0", "DraftTarget", {"acceptance_window": 8}, "not permitted"),
    ],
)
def test_the_stand_in_refuses_what_each_release_refuses(standin, version, name, fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        getattr(standin(version), f"{name}DecodingConfig")(max_draft_len=3, **fields)
