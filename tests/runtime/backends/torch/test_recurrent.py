"""Passes of models with recurrent layers, against the model's own with no cache. On a GPU if there is one."""

import numpy as np
import pytest
import torch

from specserve.runtime.backends.torch import recurrent_obstacle
from specserve.runtime.backends.torch.checkpoint import ModelError
from specserve.runtime.backends.torch.recurrent import RecurrentCache
from specserve.runtime.engine.runner import Segment
from specserve.runtime.speculation.tree import ROOT
from support import transformers_models
from support.recurrent_models import COMMONEST, OTHERS, uncached_logits, write_recurrent
from support.slotted import Slotted

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(recurrent_obstacle()), reason="transformers is too old.")]

TOKENS = np.random.default_rng(0).integers(0, 256, 100).tolist()
WRONG = TOKENS[::-1]
# One with each kind of layer is in the default run: a delta rule, a convolution alone, and each Mamba.
QUICK = ["qwen3.5", "lfm2", "nemotron-3", "mamba"]
FAMILIES = [pytest.param(each, marks=[] if each in QUICK else pytest.mark.full) for each in (*COMMONEST, *OTHERS)]


class Served:
    """A runner on which every slot's sequence is `TOKENS`."""

    def __init__(self, folder, family, **settings):
        self.model = write_recurrent(folder, family)
        self.expected = uncached_logits(self.model, TOKENS)
        self.runner, self.shapes = Slotted(transformers_models.load(folder, **settings)), []
        self.embeddings = self.runner._lm.get_input_embeddings()
        self.embeddings.register_forward_pre_hook(lambda _, inputs: self.shapes.append(tuple(inputs[0].shape)))

    def check(self, *segments):
        """The rows after right tokens must be transformers'. Return the shape of each call of the model."""
        self.shapes.clear()
        for segment, logits in zip(segments, self.runner.forward(segments), strict=True):
            entries = range(segment.end - segment.logit_rows, segment.end)
            right = [entry for entry in entries if segment.tokens[entry - segment.start] == TOKENS[entry]]
            np.testing.assert_allclose(logits[: len(right)], self.expected[right], atol=2e-3 * self.expected.std())
        return self.shapes


def verifying(slot, start, right=0, wrong=0, new=1):
    """`new` tokens, and then a draft that begins with `right` tokens."""
    end = start + new + right
    tokens, count = TOKENS[start:end] + WRONG[end : end + wrong], right + wrong
    return Segment(slot, start, tokens, 1 + count, range(ROOT, count - 1), logprobs=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_rejected_drafts_leave_no_trace_and_a_saved_state_resumes(tmp_path, family):
    served = Served(tmp_path, family)
    runner, check = served.runner, served.check
    check(verifying(0, 0, new=33))
    check(verifying(0, 33, 2, 3, new=37), verifying(2, 0, 0, 4))  # One starts its sequence, and the other goes on.
    assert len(check(verifying(2, 1, 3, 0), verifying(0, 72, 0, 2))) == 1
    runner.save_state(0, 8)
    assert len(check(verifying(0, 73), verifying(2, 5, 1, 6))) == 1
    check(verifying(0, 74), verifying(2, 7))
    check(verifying(2, 8))
    for slot in (1, 2):  # What the first does with the state must not reach the second.
        runner.copy_prefix(0, slot, 73)
        runner.load_state(slot, 8, 73)
        check(verifying(slot, 73, 1, 1, new=20))
    check(verifying(0, 0, 1, 1), verifying(1, 0, new=3))


@pytest.mark.parametrize("family", QUICK)
def test_a_draft_computes_one_token_at_each_step_and_takes_any_of_them_back(tmp_path, family):
    check = Served(tmp_path, family).check
    check(Segment(0, 0, TOKENS[:20], 1, settled=16), Segment(1, 0, TOKENS[:3], 1, settled=-1))
    for step, tokens in enumerate([TOKENS, TOKENS, WRONG, WRONG]):
        steps = [
            Segment(slot, start, [tokens[start]], 1, settled=settled)
            for slot, start, settled in ((0, 20 + step, 16), (1, 3 + step, -1))
        ]
        assert check(*steps) == [(2, 1)]
    check(Segment(0, 22, TOKENS[22:24], 2, settled=20), Segment(1, 5, TOKENS[5:6], 1, settled=2))
    check(Segment(0, 20, TOKENS[20:21], 1, settled=20), Segment(1, 2, TOKENS[2:9], 7))


@pytest.mark.parametrize(("family", "width"), [("qwen3.5", 4), ("lfm2", 1)])
def test_only_a_memory_makes_it_compute_accepted_tokens_again(tmp_path, family, width):
    check = Served(tmp_path, family).check
    check(verifying(0, 0, 3, 2, new=9))
    assert check(verifying(0, 12)) == [(1, width)]
    assert check(verifying(0, 13)) == [(1, 1)]


def assert_chosen(served, segments):
    for segment, output in zip(segments, served.runner.run(segments), strict=True):
        best = torch.tensor(served.expected[segment.tree_start - 1]).log_softmax(-1).max(-1)
        assert output.rows[0].logprobs == [(best.indices.item(), pytest.approx(best.values.item(), abs=2e-3))]


def test_a_pass_that_fails_after_its_decode_rows_leaves_their_states_as_they_were(tmp_path):
    served = Served(tmp_path, "qwen3.5")
    served.check(verifying(0, 0, 2, 2, new=9), verifying(1, 0, new=5), verifying(2, 0, new=5))
    segments = [verifying(0, 11, 1, 1), verifying(1, 5), verifying(2, 5, new=40)]

    def run_out(_, inputs):
        if inputs[0].shape[1] == 40:
            raise torch.OutOfMemoryError

    with served.runner._lm.model.norm.register_forward_pre_hook(run_out), pytest.raises(torch.OutOfMemoryError):
        served.runner.run(segments)
    assert_chosen(served, segments[:2])
    assert_chosen(served, segments[2:])


def test_a_segment_that_is_computed_again_starts_from_the_same_state(tmp_path):
    served = Served(tmp_path, "qwen3.5")
    served.check(verifying(0, 0, new=40), verifying(1, 0, 2, 2, new=5))
    for buffer in served.runner._store.buffers.values():
        buffer[1, :, 20:40] = torch.nan
    served.shapes.clear()
    assert_chosen(served, [verifying(0, 40), verifying(1, 7, 1, 1)])
    assert [rows for rows, _ in served.shapes] == [2, 1]
    assert_chosen(served, [verifying(1, 9)])


@pytest.mark.parametrize(("family", "layers"), [("qwen3.5", 4), ("lfm2", 3), ("nemotron-3", 5), ("mamba", 2)])
def test_the_last_tap_and_the_tables_give_the_logits(tmp_path, family, layers):
    served = Served(tmp_path, family, taps=[0, layers])
    served.check(verifying(0, 0, 2, 2, new=9), verifying(1, 0, new=4))
    served.check(verifying(0, 11, 1, 1), verifying(1, 4))
    runner = served.runner
    first, last = runner.hidden_states([(0, 0, 13)]).unbind(1)
    norms = ("norm", "norm_f", "embedding_norm")
    (norm,) = (each for name, each in runner._lm.base_model.named_children() if name in norms)
    torch.testing.assert_close(first, runner.tables[0][TOKENS[:13]])
    np.testing.assert_allclose((norm(last) @ runner.tables[1].T).cpu(), served.expected[:13], atol=2e-3)


def test_it_is_not_compiled(tmp_path):
    with pytest.raises(ModelError, match="has recurrent layers, which `compile` cannot take"):
        Served(tmp_path, "lfm2", compile=True)


@pytest.mark.parametrize(("family", "lost"), [("qwen3.5", "get_recurrent_state"), ("lfm2", "get_conv_state")])
def test_a_model_that_loses_its_state_is_found_out_as_it_loads(tmp_path, monkeypatch, family, lost):
    read = getattr(RecurrentCache, lost)
    monkeypatch.setattr(RecurrentCache, lost, lambda *a, **k: None if (state := read(*a, **k)) is None else 0 * state)
    with pytest.raises(ModelError, match="cannot be rolled back"):
        Served(tmp_path, family)
