"""Makes a fast runner, and proves it on the GPU that it will serve from. The checks take seconds."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ....engine.runner import Segment
from ..device import Device
from ..eager_sampler import EagerSampler
from ..fallback import FailedCheck
from .products import quantized
from .runner import FastRunner

_LAYERS, _ROWS = 2, 4  # that are compared with transformers'
# Our error against float32 may be this many times that of transformers in 16 bits. A wrong kernel's is far larger.
_ERROR_RATIO = 2.0


def proven_runner(model: Any, device: Device, max_seq_len: int, slots: int, kv_tokens: int, int8: bool) -> FastRunner:
    """`model` is transformers' own. It may stay on the CPU, so that the GPU never holds the weights twice."""
    with device.current(), torch.no_grad():
        _check_logits(_first_layers(model), device, max_seq_len, int8)
        runner = FastRunner(model, device, max_seq_len, slots, kv_tokens, int8)
        EagerSampler(device, runner.sampler, 1, max_seq_len).check()
        eager = list(runner.steps)
        runner.record_graphs()
        runner.exact = _check_graphs(runner, eager)
    return runner


def _first_layers(model: Any) -> Any:
    layers = model.model.layers
    try:
        model.model.layers = layers[:_LAYERS]
        return copy.deepcopy(model)
    finally:
        model.model.layers = layers


def _check_logits(model: Any, device: Device, max_seq_len: int, int8: bool) -> None:
    """A long prompt, a short one, and a pass that they share after a rejected draft, against passes with no cache."""
    runner = FastRunner(model, device, max_seq_len, 2, 2 * max_seq_len, int8)
    tokens = _any_tokens(runner)
    rows = min(_ROWS, len(tokens) - 1)
    cuts = [len(tokens) - rows, 1]
    runner.run([Segment(slot, 0, tokens[:cut] + tokens[-1:], 0) for slot, cut in enumerate(cuts)])
    runner.run([Segment(slot, cut, tokens[cut : cut + rows], rows) for slot, cut in enumerate(cuts)])
    ours = runner.decoder.logits[: 2 * rows].clone()
    del runner

    model.to(device.place)
    for module in model.model.layers.modules() if int8 else ():  # This checks the kernels, and not int8 itself.
        if isinstance(module, torch.nn.Linear):
            weight, scales = quantized(module.weight)
            module.weight.data = weight * scales[:, None]
    ids = torch.tensor([tokens], device=device.place)
    wanted = torch.tensor([cut + row for cut in cuts for row in range(rows)], device=device.place)

    def logits_in(dtype: Any) -> Any:
        for weight in model.parameters():  # `model.to` would round the rope's frequencies too.
            weight.data = weight.data.to(dtype)
        return model(input_ids=ids, use_cache=False, logits_to_keep=wanted).logits[0].float()

    narrow = model.lm_head.weight.dtype
    exact, theirs = logits_in(torch.float32), logits_in(narrow)
    ours_off, theirs_off = (float((each - exact).norm() / exact.norm()) for each in (ours, theirs))
    if not ours_off <= _ERROR_RATIO * max(torch.finfo(narrow).eps, theirs_off):
        raise FailedCheck(
            f"its logits differ from transformers' by {ours_off:.2%}, where rounding explains {theirs_off:.2%}"
        )


def _check_graphs(runner: FastRunner, eager: list[Callable[[], None]]) -> bool:
    """Raise unless each graph gives the bits of its eager pass. Return whether they all give the same bits.

    Each computes the end of one sequence again, from another place and so in other rows of other tiles.
    """
    tokens, graphs, most = _any_tokens(runner), runner.steps, runner.sampler.max_rows

    def bits(step: Callable[[], None], count: int, neighbours: int = 0) -> Any:
        segments = [Segment(1, 0, tokens[:neighbours], 0)] if neighbours else []
        segments.append(Segment(0, len(tokens) - count, tokens[-count:], min(count, most)))
        runner.steps = [step] * len(graphs)
        runner.decoder.logits.zero_()  # A graph that did nothing must not pass.
        chosen = [row and row.token for row in runner.run(segments)[-1].rows]
        return runner.decoder.logits[: len(chosen)].view(torch.int32).clone(), chosen

    whole, is_exact = bits(eager[-1], len(tokens))[0], True
    for rows, graph, launch in zip(runner.buckets, graphs, eager, strict=True):
        count, neighbours = min(rows - rows // 4, len(tokens)), min(rows // 8, 3, len(tokens))
        (replayed, chosen), (launched, expected) = (bits(step, count, neighbours) for step in (graph, launch))
        if chosen != expected or not torch.equal(replayed, launched):
            raise FailedCheck(f"its CUDA graph for {rows} rows gives other results than its kernels do without one")
        is_exact &= torch.equal(replayed, whole[-len(replayed) :])
    runner.steps = graphs
    runner.release(0)
    runner.release(1)
    return is_exact


def _any_tokens(runner: FastRunner) -> list[int]:
    """As many as one pass takes. On a GPU, they fill two pages for each split of attention."""
    length = min(runner.max_seq_len, runner.max_rows)
    return list(np.random.default_rng(0).integers(0, runner.vocab_size, length).tolist())
