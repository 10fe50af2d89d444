"""The device's sampler against the host's. On a GPU if there is one, and otherwise in Triton's interpreter."""

import numpy as np
import pytest
import torch

from specserve.runtime.api.options import Options
from specserve.runtime.backends.torch import sampler
from specserve.runtime.backends.torch.device import device_for
from specserve.runtime.backends.torch.eager_sampler import EagerSampler
from specserve.runtime.engine.runner import NOT_FINITE, Segment
from specserve.runtime.engine.sampling import gumbel_noise, sample_rows
from support.decoders import ON_GPU, PLACE

VOCAB, ROWS = (128_253, 48) if ON_GPU else (1003, 4)


@pytest.fixture
def on_device(monkeypatch):
    if not ON_GPU:  # A row takes several blocks here too.
        monkeypatch.setattr(sampler, "_SCORE_BLOCK", 512)
        monkeypatch.setattr(sampler, "_ROW_BLOCK", 512)
    device = device_for(PLACE)
    return EagerSampler(device, sampler.Sampler(device, VOCAB, slots=3, max_rows=3), slots=3, max_seq_len=2**17)


def both(on_device, segments, logits):
    ours = [row for output in on_device(segments, torch.from_numpy(logits).to(PLACE)) for row in output.rows]
    shares = np.split(logits, np.cumsum([segment.logit_rows for segment in segments])[:-1])
    return ours, [row for pair in zip(segments, shares, strict=True) for row in sample_rows(*pair)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1},
        {"temperature": 0.7, "top_k": 1, "presence_penalty": 3},
        {"temperature": 5, "top_k": 3},
        {"temperature": 5, "top_k": 700},
        {"temperature": 5, "top_k": 2**31 - 1},
        {"temperature": 2, "top_p": 0.2},
        {"temperature": 2, "top_p": 1e-60},
        {"temperature": 3, "top_k": 12, "top_p": 0.6},
        {"temperature": 1e-4, "top_p": 0.9},
        {"repetition_penalty": 1.4, "presence_penalty": -0.5, "frequency_penalty": 0.7},
        {"temperature": 0.5, "repetition_penalty": 0.8, "frequency_penalty": -0.2},
        {"temperature": 6, "min_p": 0.6},
        {"temperature": 6, "min_p": 0.5, "top_k": 30, "top_p": 0.8},
        {"temperature": 2, "logit_bias": '{"0": 14, "1002": 13.5, "5000000": 9}', "repetition_penalty": 1.1},
        {"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 2, "penalize_prompt": False},
    ],
    ids=str,
)
def test_it_chooses_the_hosts_tokens(on_device, options):
    random = np.random.default_rng(len(str(options)))
    # Logits in 16 bits have many ties, and the likeliest tokens come often in the context.
    usual = 3 * random.standard_normal(VOCAB)
    logits = (np.round(4 * usual + random.standard_normal((ROWS + 1, VOCAB))) / 4).astype(np.float32)
    tokens = np.argsort(-usual)[random.integers(0, 8, 600)].tolist()
    asked = {"cached": tokens, "options": Options(**options), "seed": int(random.integers(2**63)) * 2 + 1}
    asked["penalty_start"] = 0 if asked["options"].penalize_prompt else 600 - ROWS - 2
    segments = [Segment(2, 600 - ROWS - 1, tokens[-ROWS - 1 :], ROWS, **asked), Segment(0, 0, [1], 1)]
    ours, hosts = both(on_device, segments, logits)
    assert [row.token for row in ours] == [row.token for row in hosts]


def test_top_p_counts_only_k_of_the_tokens_that_tie_for_the_kth_place(on_device):
    logits = np.full((ROWS, VOCAB), -1, np.float32)
    logits[:, 17] = 0  # It has 73% of the top two, and far less of all that tie.
    options = Options(temperature=1, top_k=2, top_p=0.7)
    ours, hosts = both(on_device, [Segment(0, 0, [0] * ROWS, ROWS, options=options)], logits)
    assert [row.token for row in ours] == [row.token for row in hosts] == [17] * ROWS


@pytest.mark.parametrize(("seed", "position"), [(0, 1), (2**64 - 1, 2**17), (2**32, 77)])
def test_it_draws_the_hosts_noise_for_every_token(on_device, seed, position):
    segment = Segment(0, position - 1, [0], 1, options=Options(temperature=1), seed=seed)
    on_device([segment], torch.zeros(1, VOCAB, device=PLACE))
    noise = on_device._sampler._noisy[0].cpu().numpy()
    np.testing.assert_allclose(noise, gumbel_noise(seed, position, VOCAB), rtol=0, atol=2e-5)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_k": 40}], ids=str)
def test_masks_confidences_and_log_probabilities_are_the_hosts(on_device, options):
    random = np.random.default_rng(0)
    logits, few = 3 * random.standard_normal((5, VOCAB), np.float32), random.random(VOCAB) < 10 / VOCAB
    asked = {"options": Options(**options), "candidates": 1, "logprobs": 3, "masks": [few, few, None, ~few]}
    ours, hosts = both(on_device, [Segment(1, 0, [0], 1, logprobs=0), Segment(0, 0, [0] * 4, 4, **asked)], logits)
    for mine, theirs in zip(ours, hosts, strict=True):
        assert mine.token == theirs.token
        assert np.array(mine.candidates) == pytest.approx(np.array(theirs.candidates), abs=1e-4)
        assert np.array(mine.logprobs) == pytest.approx(np.array(theirs.logprobs), abs=1e-4)
    ours, hosts = both(on_device, [Segment(0, 0, [0, 0], 2)], logits[:2])  # No mask lingers.
    assert [row.token for row in ours] == [row.token for row in hosts]


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 5, "top_p": 0.5}], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_with_nothing_to_choose_fails_alone(on_device, options):
    logits = np.random.default_rng(0).standard_normal((5, VOCAB), np.float32)
    logits[0, 9], logits[1, VOCAB - 1], logits[2] = np.nan, np.inf, -np.nan
    masks = [None, None, None, np.zeros(VOCAB, bool), None]
    ours, hosts = both(on_device, [Segment(0, 0, [0] * 5, 5, options=Options(**options), masks=masks)], logits)
    assert [row.token for row in ours] == [NOT_FINITE] * 4 + [hosts[4].token]
