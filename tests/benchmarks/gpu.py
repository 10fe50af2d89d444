"""The fast runner's speed on a GPU, through the real loop, beside transformers. `scripts/gpu-check` runs it.

The models have real shapes and made-up weights, so nothing is downloaded and every cost is real. Each model predicts
a fixed successor of its last token, and the draft knows the target's successor for 75% of the tokens.
"""

import argparse
import asyncio
import gc
import statistics
import sys
import time
from collections import defaultdict

import numpy as np
import torch
import transformers

from specserve.runtime.backends.torch.device import device_for
from specserve.runtime.backends.torch.fallback import provide_c_compiler
from specserve.runtime.backends.torch.fast.checks import proven_runner
from specserve.runtime.engine.blocks import BlockManager
from support.decoders import ON_GPU, PLACE
from support.scripted import Stack, request

ACCEPTANCE, REPEATS = 0.75, 3
SHAPES = {  # hidden size, MLP size, layers, heads, KV heads and vocabulary
    "8B": (4096, 14336, 32, 32, 8, 128256),
    "3B": (3072, 8192, 28, 24, 8, 128256),
    "1B": (2048, 8192, 16, 32, 8, 128256),
    "0.25B": (576, 1536, 30, 9, 3, 128256),
}
# Each needs this many GiB, because transformers keeps its own copy of the weights.
PAIRS = {"8B+1B": 48, "3B+1B": 27, "1B+0.25B": 0}
SAMPLED = {"temperature": 0.8, "top_p": 0.95}
random = np.random.default_rng(0)


def made_up_model(shape, acceptance):
    hidden, inner, layers, heads, kv_heads, vocab = shape
    config = transformers.LlamaConfig(
        vocab_size=vocab, hidden_size=hidden, intermediate_size=inner, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=kv_heads, tie_word_embeddings=False, eos_token_id=None,
    )  # fmt: skip
    with PLACE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if ON_GPU else torch.float16)
    model.eval().requires_grad_(False)
    for name, weight in model.model.layers.named_parameters():
        if weight.ndim == 2:  # The layers add little, so the last state still resembles the token's embedding.
            weight.normal_(std=weight.shape[1] ** -0.5 / (10 if name.split(".")[-2] in ("o_proj", "down_proj") else 1))
    successors = np.random.default_rng(1).permutation(vocab)
    mistaken = np.flatnonzero(np.random.default_rng(2).random(vocab) >= acceptance)
    successors[mistaken] = np.roll(successors[mistaken], 1)
    model.lm_head.weight[torch.from_numpy(successors)] = model.model.embed_tokens.weight.normal_() * (20 / hidden)
    return model


def timed(work):
    device = device_for(PLACE)
    device.wait()
    started = time.perf_counter()
    result = work()
    device.wait()
    return time.perf_counter() - started, result


def bandwidth(size):
    """Bytes a second that a copy reads and writes."""
    source = torch.randint(255, (size,), dtype=torch.uint8, device=PLACE)
    copy = source.clone()
    return 2 * size * 10 / min(timed(lambda: [copy.copy_(source) for _ in range(10)])[0] for _ in range(3))


class Contest:
    def __init__(self, shapes, loads, tokens, int8_draft):
        """Each request has a prompt of `tokens` and an answer of as many."""
        self.loads, self.tokens = loads, tokens
        self.target, self.draft = made_up_model(shapes[0], 1), made_up_model(shapes[1], ACCEPTANCE)
        runners = [
            proven_runner(model, device_for(PLACE), 2 * tokens, max(*loads, 2), 10**9, int8)
            for model, int8 in ((self.target, False), (self.draft, int8_draft))
        ]
        self.stack, self.step_seconds = Stack(*runners), []
        self.stack.target.warm_up()
        self.stack.draft.warm_up()
        self.sides = {
            "plain": lambda prompts: self.ours(prompts, draft_tokens=0),
            "speculative": self.ours,
            "sampled": lambda prompts: self.ours(prompts, **SAMPLED),
            "generate": self.theirs,
            "assisted": lambda prompts: self.theirs(prompts, assistant_model=self.draft),
        }

    def ours(self, prompts, **options):
        async def one(prompt, seed):
            chunks = self.stack.source.generate(request(prompt, max_tokens=self.tokens, seed=seed, **options))
            times, tokens = zip(*[(time.perf_counter(), chunk.tokens) async for chunk in chunks], strict=True)
            if len(prompts) == 1 and options.get("draft_tokens") == 0:
                self.step_seconds.append((times[-1] - times[0]) / (len(times) - 1))
            return [token for part in tokens for token in part]

        async def together():
            return await asyncio.gather(*map(one, prompts, range(len(prompts))))

        return asyncio.run(together())

    def theirs(self, prompts, **options):
        ids = torch.tensor(prompts, device=PLACE)
        made = self.target.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=self.tokens, do_sample=False, **options
        )
        return made[:, self.tokens :].tolist()

    def lap(self):
        """Tokens a second for each load and side. The sides take turns, so that a drifting GPU treats them alike."""
        rates = {}
        for load in self.loads:
            prompts, answers = random.integers(self.target.config.vocab_size, size=(load, self.tokens)).tolist(), {}
            for name, side in self.sides.items():
                if name != "assisted" or load == 1:  # transformers assists only one sequence at a time.
                    self._forget_prefixes()
                    seconds, answers[name] = timed(lambda side=side, prompts=prompts: side(prompts))
                    rates[load, name] = sum(map(len, answers[name])) / seconds
            if not answers["plain"] == answers["speculative"] == answers["generate"]:
                raise SystemExit(f"With {load} at once, plain, speculative and transformers' answers are not the same.")
        if self.stack.fallbacks:
            raise SystemExit("The draft model failed, so these are not the times of speculation.")
        return rates

    def _forget_prefixes(self):
        for engine in (self.stack.target, self.stack.draft):
            engine.blocks = engine.queue.blocks = BlockManager(engine.runner)


def table(contest, laps, bytes_a_second):
    rates = defaultdict(list)
    for lap in laps:
        for key, rate in lap.items():
            rates[key].append(rate)

    def ratio(load, side, baseline):
        return statistics.median(a / b for a, b in zip(rates[load, side], rates[load, baseline], strict=True))

    yield f"Tokens a second, prefill included, as the median of {len(laps)}:"
    yield "At once" + "".join(f"{name:>13}" for name in (*contest.sides, "spec / plain"))
    for load in contest.loads:
        cells = [f"{statistics.median(rates[load, name]):.0f}" if rates[load, name] else "" for name in contest.sides]
        yield f"{load:7}" + "".join(f"{cell:>13}" for cell in (*cells, f"{ratio(load, 'speculative', 'plain'):.2f}x"))
    read = sum(weight.nbytes for name, weight in contest.target.named_parameters() if "embed_tokens" not in name)
    share = read / statistics.median(contest.step_seconds[-len(laps) :]) / bytes_a_second
    yield f"Plain decoding reads the weights at {share:.0%} of the {bytes_a_second / 1e9:.0f} GB/s that a copy moves."
    yield f"Speculation is {ratio(1, 'speculative', 'assisted'):.2f}x transformers' assisted generation."
    yield f"The target is {'exact' if contest.stack.target.runner.exact else 'not exact'} on this GPU."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", choices=PAIRS, help="Llama shapes. By default the largest that fit.")
    parser.add_argument("--int8-draft", action="store_true")
    parser.add_argument("--seconds", type=float, default=120, help="No further lap starts that would end after this.")
    given, started = parser.parse_args(), time.perf_counter()
    pair = given.pair or next(name for name, gib in PAIRS.items() if gib * 2**30 <= torch.cuda.mem_get_info()[0])
    transformers.utils.logging.set_verbosity_error()
    provide_c_compiler()
    bytes_a_second = bandwidth(2**30)
    print(f"Making, compiling and checking {pair}", file=sys.stderr)
    contest = Contest([SHAPES[name] for name in pair.split("+")], (1, 8, 32), 128, given.int8_draft)
    gc.freeze()  # as a server does once it has loaded
    lap_seconds, laps = timed(contest.lap)[0], []  # The first lap warms both sides up, and is not counted.
    while not laps or (len(laps) < REPEATS and time.perf_counter() - started + lap_seconds < given.seconds):
        laps.append(contest.lap())
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}: Llama {pair}{', draft in int8' * given.int8_draft}")
    print(*table(contest, laps, bytes_a_second), sep="\n")


if __name__ == "__main__":
    main()
