"""vLLM's logits for random heads, as a build writes them. An overfitted head would survive a misread flag."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from heads import layouts
from heads.loading import RANDOM, TARGET, TARGET_LAYERS, runner_for
from heads.test_logits import drafted_part, our_logits
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.vllm.arguments import engine_arguments
from support.current_models import write_current
from support.transformers_models import load
from support.vllm import build_for_vllm, needs_vllm, run_in_vllm

pytestmark = needs_vllm

AS_SAVED = (
    *("eagle3-norm-before-fc", "eagle3-fc-norm", "eagle3-norm-output", "eagle3-narrow", "eagle3-window"),
    *("dflash-last-layer", "dflash-from-anchor"),
)


def trainers(case):
    expected = load_file(RANDOM[case] / "expected.safetensors")
    return expected["tokens"].tolist(), expected["logits"]


def as_saved(case):
    tokens, logits = trainers(case)
    # Within a round, vLLM moves a window with each row, and speculators leaves it where the first row has it.
    return RANDOM[case], tokens, logits[:1] if case == "eagle3-window" else logits


def with_a_whole_d2t(folder):
    head = RANDOM["eagle3-norm-before-residual"]
    tensors = layouts.read_tensors(head) | {"d2t": np.zeros(264, np.int64), "t2d": np.ones(264, bool)}
    return layouts.write_head(folder, layouts.read_config(head), tensors), *trainers(head.name)


def with_a_moving_window(case, folder):
    """The reference is our own head in z-lab's layout, whose window moves as vLLM's does."""
    config = layouts.read_config(RANDOM[case])
    own = {
        key: config[key] for key in ("aux_hidden_state_layer_ids", "draft_vocab_size", "block_size", "mask_token_id")
    }
    flat = config["transformer_layer_config"] | own | {"architectures": ["DFlashDraftModel"]}
    flat |= {"is_causal": False} if config["sliding_window_non_causal"] else {}
    layouts.write_head(folder, flat, layouts.read_tensors(RANDOM[case]))
    target, (tokens, _) = load(TARGET, slots=4, taps=range(9)), trainers(case)
    return RANDOM[case], tokens, drafted_part(folder, our_logits(runner_for(folder, target), target, tokens)).numpy()


def with_markov_bias(head, tokens, logits):
    """By DSpark's definition, each row gets a bias from the token that was chosen before it."""
    tensors, previous, rows = layouts.read_tensors(head), tokens[-1], []
    for row in logits:
        rows.append(row + tensors["markov_head.markov_w2.weight"] @ tensors["markov_head.markov_w1.weight"][previous])
        previous = rows[-1].argmax() + (tensors["d2t"][rows[-1].argmax()] if "d2t" in tensors else 0)
    return head, tokens, np.array(rows)


def dspark_of_speculators(folder):
    head = layouts.dspark(RANDOM["dflash-from-anchor"], folder, "speculators", TARGET_LAYERS)
    return with_markov_bias(head, *trainers("dflash-from-anchor"))


def dspark_with_every_variant(folder):
    """Reordering each head's rows for interleaved RoPE changes no logit, and nor does a sink that takes no share."""
    keys = {"rope_is_neox_style": False, "attention_sink_bias": True, "dspark_bonus_anchor": True}
    head = layouts.dspark(RANDOM["dflash-plain"], folder, "specforge", TARGET_LAYERS, **keys)
    tensors, order = layouts.read_tensors(head), np.arange(16).reshape(2, 8).T.flatten()
    for name, tensor in tensors.items():
        if re.search(r"\.[qk]_(proj|norm)\.", name):
            tensors[name] = tensor.reshape(len(tensor) // 16, 16, -1)[:, order].reshape(tensor.shape).copy()
    tensors |= {f"layers.{layer}.self_attn.attention_sink_bias": np.full(2, -100, np.float32) for layer in (0, 1)}
    layouts.write_head(head, layouts.read_config(head), tensors)
    return with_markov_bias(head, *trainers("dflash-plain"))


CASES = {
    **{case: lambda _, case=case: as_saved(case) for case in AS_SAVED},
    "eagle3-whole-d2t": with_a_whole_d2t,
    "dflash-window": lambda folder: with_a_moving_window("dflash-window", folder),
    "dflash-non-causal": lambda folder: with_a_moving_window("dflash-non-causal", folder),
    "dspark-speculators": dspark_of_speculators,
    "dspark-variants": dspark_with_every_variant,
}


def asked(folder, target, head, tokens, followed=1):
    repository = build_for_vllm(folder, target, head)
    arguments = engine_arguments(repository, Manifest.read(repository))
    return {"arguments": arguments, "prompt": tokens[:-followed], "follow": tokens[-followed:]}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {name: make(tmp_path_factory.mktemp(name) / "head") for name, make in CASES.items()}


@pytest.fixture(scope="module")
def found(tmp_path_factory, cases):
    """The logits that vLLM gives for each case. One process runs them all, so that vLLM is imported once."""
    engines = {
        name: asked(tmp_path_factory.mktemp("repository"), TARGET, head, tokens, 3 if "eagle3" in name else 1)
        for name, (head, tokens, _) in cases.items()
    }
    folder = tmp_path_factory.mktemp("gemma")
    write_current(target := folder / "target", "gemma-4")
    engines["gemma-dspark"] = asked(folder, target, layouts.gemma_dspark(target, folder / "head"), [5, 6, 7, 8])
    return run_in_vllm(Path(__file__).with_name("head_logits.py"), engines)


@pytest.mark.parametrize("case", CASES)
def test_vllm_computes_a_head_as_it_was_trained(cases, found, case):
    *_, expected = cases[case]
    np.testing.assert_allclose(found[case][: len(expected)], expected, atol=1e-4, rtol=0)


def test_a_dspark_head_of_gemma_layers_loads_and_drafts_a_block(found):
    """vLLM refuses this head if it lacks a tensor. There is no reference for its logits."""
    assert np.array(found["gemma-dspark"]).shape == (3, 264)
