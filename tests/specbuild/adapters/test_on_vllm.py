"""The repository's copy of an adapter on the real vLLM, which renames and fuses each family's modules."""

import re

import pytest
import torch

from specserve import Client
from support.adapters import TOKENS, load_model, logits, write_adapter
from support.current_models import CURRENT, write_current
from support.vllm import build_for_vllm, needs_vllm, serving_vllm

pytestmark = needs_vllm

PROMPT = TOKENS % 256  # The later ids stand for images and sound.
UNEVEN = {"use_rslora": True, "rank_pattern": {"v_proj": 12, "gate_proj": 2}, "alpha_pattern": {r"0\.mlp\.up_proj": 3}}


@pytest.mark.parametrize("family", ["mistral-3", "qwen3.5-moe"])
def test_an_adapter_of_every_matrix_gives_pefts_log_probabilities(tmp_path, family):
    write_current(base := tmp_path / "base", family)
    plain = load_model(base, kind := CURRENT[family].architecture)
    linear = [name for name, module in plain.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if not re.search(r"lm_head|\.(experts|router|gate)\b", name)]
    trained = write_adapter(tmp_path / "sql", base, kind=kind, target_modules=targets, **UNEVEN)
    repository = build_for_vllm(tmp_path, base, adapters={"sql": str(tmp_path / "sql")})
    with serving_vllm(repository) as server, Client(server.url) as client:
        for adapter, reference in (("sql", trained), (None, plain)):
            reply = client.generate(
                "", input_ids=PROMPT[0].tolist(), max_tokens=1, end_id=-1, logprobs=5, adapter=adapter
            )
            top, expected = reply.logprobs[0].top, logits(reference, PROMPT)[0, -1].log_softmax(-1)
            assert [each.logprob for each in top] == pytest.approx([float(expected[e.token_id]) for e in top], abs=2e-3)
