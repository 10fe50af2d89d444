"""Models whose logits a test chooses, under the real engine, loop and policy."""

import asyncio
from collections import Counter

import numpy as np

from specserve.runtime.interfaces import TokenRequest
from specserve.runtime.local.engine import LocalEngine
from specserve.runtime.local.scheduler import Scheduler
from specserve.runtime.loop import SpeculativeLoop
from specserve.runtime.options import Options
from specserve.runtime.policy import Policy


class ScriptedModel:
    """Its "KV cache" is the tokens themselves, so a wrong rollback or reuse changes its logits."""

    kv_bytes_per_token = 1

    def __init__(self, rule, vocab_size=12, max_seq_len=256, slots=4):
        self.rule, self.vocab_size, self.max_seq_len, self.slots = rule, vocab_size, max_seq_len, slots
        self.cache = [[] for _ in range(slots)]
        self.passes = []  # for each, how many tokens of each sequence it read

    def forward(self, segments):
        assert len({segment.slot for segment in segments}) == len(segments)
        self.passes.append([len(segment.tokens) for segment in segments])
        results = []
        for segment in segments:
            assert segment.start <= len(self.cache[segment.slot])
            assert 1 <= segment.logit_rows <= len(segment.tokens)
            assert all(0 <= token < self.vocab_size for token in segment.tokens)
            context = self.cache[segment.slot] = [*self.cache[segment.slot][: segment.start], *segment.tokens]
            assert len(context) <= self.max_seq_len
            ends = range(len(context) - segment.logit_rows + 1, len(context) + 1)
            results.append(np.array([self.rule(context[:end]) for end in ends], np.float32))
        return results

    def copy_prefix(self, source, destination, length):
        self.cache[destination] = self.cache[source][:length]

    def release(self, slot):
        self.cache[slot] = []

    @property
    def tokens_read(self):
        return sum(map(sum, self.passes))


def chaotic(seed, vocab_size=12):
    """Logits that depend on every token of the context."""
    return lambda context: 2 * np.random.default_rng([seed, len(context), *context]).standard_normal(vocab_size)


def contrary(rule):
    return lambda context: -rule(context)


def reciting(script, prompt_length, vocab_size):
    """Says `script` after the prompt, and then repeats its last token."""
    return lambda context: 50 * np.eye(1, vocab_size, script[min(len(context) - prompt_length, len(script) - 1)])[0]


def make_loop(target, draft=None, *, max_draft_tokens=8, prompt_lookup=True, engine=LocalEngine, max_num_tokens=None):
    scheduler = Scheduler(max_num_tokens)
    draft_engine = LocalEngine(draft, scheduler) if draft else None
    policy = Policy(engine(target, scheduler), max_draft_tokens, prompt_lookup)
    return SpeculativeLoop(policy, draft_engine, target.slots)


def request(prompt, end_ids=(), **options):
    options = Options(**options)
    return TokenRequest(list(prompt), options, options.max_tokens, frozenset(end_ids), options.seed or 0)


async def chunks_of(loop, token_request):
    return [chunk async for chunk in loop.generate(token_request)]


async def tokens_of(loop, token_request):
    return [token for chunk in await chunks_of(loop, token_request) for token in chunk.tokens]


def run(loop, token_request):
    """The tokens, the finish reason and the chunks of one request."""
    chunks = asyncio.run(chunks_of(loop, token_request))
    return [token for chunk in chunks for token in chunk.tokens], chunks[-1].finish_reason, chunks


def penalized(logits, context, options):
    """The oracle's scores: TensorRT-LLM's rule, one token at a time."""
    scores = np.array(logits, np.float64) / (options.temperature or 1)
    for token, count in Counter(context).items():
        factor = options.repetition_penalty if scores[token] < 0 else 1 / options.repetition_penalty
        scores[token] = scores[token] * factor - options.presence_penalty - options.frequency_penalty * count
    return scores


def greedy_oracle(rule, token_request):
    output = []
    while len(output) < token_request.max_tokens:
        context = [*token_request.prompt, *output]
        scores = penalized(rule(context), context, token_request.options)
        if len(output) < token_request.options.min_tokens:
            scores[list(token_request.end_ids)] = -np.inf
        if (token := int(scores.argmax())) in token_request.end_ids:
            return output, "stop"
        output.append(token)
    return output, "length"
