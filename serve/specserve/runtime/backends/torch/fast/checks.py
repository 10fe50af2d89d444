"""Makes a fast runner, and proves it on the GPU that it will serve from. The checks take seconds."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ....engine.runner import Segment, pages_for
from ..device import Device
from ..eager_sampler import EagerSampler
from ..fallback import FailedCheck, free_memory
from . import PAGE
from .products import quantized
from .runner import FastRunner

_LAYERS = 2  # that are compared with transformers'
# Our error against float32 may be this many times that of transformers in 16 bits. A wrong kernel's is far larger.
_ERROR_RATIO = 2.0


def proven_runner(
    model: Any, device: Device, max_seq_len: int, slots: int, kv_tokens: int, int8: bool, taps: Sequence[int] = ()
) -> FastRunner:
    """`model` is transformers' own. It may stay on the CPU, so that the GPU never holds the weights twice."""
    with device.current(), torch.no_grad():
        _check_logits(_first_layers(model), device, max_seq_len, int8)
        free_memory()
        runner = FastRunner(model, device, max_seq_len, slots, kv_tokens, int8, taps)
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
    """Raise unless each bucket's kernels, which have tiles of their own, give the logits of a pass with no cache."""
    tokens, passes = _our_logits(FastRunner(model, device, max_seq_len, 2, 2 * max_seq_len, int8))
    free_memory()
    model.to(device.place)
    for module in model.model.layers.modules() if int8 else ():  # This checks the kernels, and not int8 itself.
        if isinstance(module, torch.nn.Linear):
            weight, scales = quantized(module.weight)
            module.weight.data = weight * scales[:, None]
    positions = sorted({position for wanted, _ in passes.values() for position in wanted})
    ids, kept = (torch.tensor(each, device=device.place) for each in ([tokens], positions))

    def logits_in(dtype: Any) -> Any:
        for weight in model.parameters():  # `model.to` would round the rope's frequencies too.
            weight.data = weight.data.to(dtype)
        return model(input_ids=ids, use_cache=False, logits_to_keep=kept).logits[0].float().cpu()

    narrow = model.lm_head.weight.dtype
    exact, theirs = logits_in(torch.float32), logits_in(narrow)
    usual = _error(theirs, exact)
    for bucket, (wanted, ours) in passes.items():
        rows = [positions.index(position) for position in wanted]
        error, rounding = (
            _error(ours, exact[rows]),
            max(torch.finfo(narrow).eps, usual, _error(theirs[rows], exact[rows])),
        )
        if not error <= _ERROR_RATIO * rounding:
            raise FailedCheck(
                f"its logits differ from transformers' by {error:.2%} in a pass of {bucket} rows, "
                f"where rounding explains {rounding:.2%}"
            )


def _our_logits(runner: FastRunner) -> tuple[list[int], dict[int, tuple[list[int], Any]]]:
    """Some tokens, and for each bucket the positions that it computed and their logits."""
    tokens, steps, passes = _any_tokens(runner), runner.steps, {}
    runner.run([_main(runner, 0, [*tokens[:-1], tokens[0]], 0)])  # Its last token is a draft that will be rejected.
    for bucket, step in zip(runner.buckets, steps, strict=True):
        segments = _batch(runner, tokens, bucket)
        runner.steps = [step] * len(steps)
        runner.run(segments)
        wanted = [position for each in segments for position in range(each.end - each.logit_rows, each.end)]
        passes[bucket] = wanted, runner.decoder.logits[: len(wanted)].to("cpu", copy=True)
    return tokens, passes


def _error(logits: Any, exact: Any) -> float:
    return float((logits - exact).norm() / exact.norm())


def _check_graphs(runner: FastRunner, eager: list[Callable[[], None]]) -> bool:
    """Raise unless each graph gives the bits of its eager pass. Return whether they all give the same bits."""
    tokens, graphs = _any_tokens(runner), runner.steps

    def bits(step: Callable[[], None], segments: list[Segment]) -> Any:
        runner.steps = [step] * len(graphs)
        runner.decoder.logits.zero_()  # A graph that did nothing must not pass.
        chosen = [row and row.token for output in runner.run(segments) for row in output.rows]
        return runner.decoder.logits[len(chosen) - segments[-1].logit_rows : len(chosen)].view(
            torch.int32
        ).clone(), chosen

    whole, _ = bits(eager[-1], [_main(runner, 0, tokens, min(len(tokens), runner.sampler.max_rows))])
    is_exact = True
    for bucket, graph, launch in zip(runner.buckets, graphs, eager, strict=True):
        (replayed, chosen), (launched, expected) = (
            bits(step, _batch(runner, tokens, bucket)) for step in (graph, launch)
        )
        if chosen != expected or not torch.equal(replayed, launched):
            raise FailedCheck(f"its CUDA graph for {bucket} rows gives other results than its kernels do without one")
        is_exact &= torch.equal(replayed, whole[-len(replayed) :])
    runner.steps = graphs
    return is_exact


def _batch(runner: FastRunner, tokens: list[int], bucket: int) -> list[Segment]:
    """The end of slot 0's sequence again, behind a short prompt. So each bucket has it in other rows of other tiles."""
    count, short = min(bucket - bucket // 4, len(tokens)), min(bucket // 8, 3, len(tokens))
    ending = _main(runner, len(tokens) - count, tokens[-count:], min(count, runner.sampler.max_rows - 1))
    return [Segment(1, 0, tokens[:short], 1, pages=[0]), ending] if short else [ending]


def _main(runner: FastRunner, start: int, tokens: list[int], rows: int) -> Segment:
    """A segment of slot 0's sequence, which leaves page 0 to the short prompt."""
    return Segment(0, start, tokens, rows, pages=range(1, 1 + pages_for(runner.max_seq_len, PAGE)))


def _any_tokens(runner: FastRunner) -> list[int]:
    """As many as one pass takes. On a GPU, they fill two pages for each split of attention."""
    length = min(runner.max_seq_len, runner.max_rows)
    return list(np.random.default_rng(0).integers(0, runner.vocab_size, length).tolist())
