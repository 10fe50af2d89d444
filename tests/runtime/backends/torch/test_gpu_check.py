"""`scripts/gpu-check` as far as it can run without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu
from specserve.runtime.backends.torch.fast.runner import FastRunner
from support.decoders import ON_GPU, PLACE


@pytest.mark.skipif(ON_GPU, reason="It would run for minutes.")
def test_without_a_gpu_it_says_so():
    script = Path(__file__).parents[4] / "scripts/gpu-check"
    done = subprocess.run([script], env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "sees no GPU" in done.stderr


def test_the_benchmark_compares_answers_and_ends_in_a_table(monkeypatch):
    monkeypatch.setattr(gpu, "proven_runner", FastRunner)  # Other tests run the checks, which are slow here.
    shape = 64, 64, 1, 2, 1, 200
    contest = gpu.Contest([shape, shape], loads=(1,), tokens=3, int8_draft=False)
    lines = list(gpu.table(contest, [contest.lap()], gpu.bandwidth(2**10)))
    assert lines[1].split()[2:7] == ["plain", "speculative", "sampled", "generate", "assisted"]
    assert len(lines[2].split()) == 7

    tokens = torch.arange(200, device=PLACE)[None]
    target, draft = (model(tokens).logits.argmax(2) for model in (contest.target, contest.draft))
    assert float((target == draft).float().mean()) == pytest.approx(gpu.ACCEPTANCE, abs=0.08)
    contest.sides = {name: lambda prompts, name=name: [[len(name)]] for name in contest.sides}
    with pytest.raises(SystemExit, match="answers are not the same"):
        contest.lap()
