"""Runners whose logits a test chooses, under the real scheduler, engine, loop and policy."""

from collections import Counter

import numpy as np

from specserve.runtime.api.options import Options
from specserve.runtime.api.tokens import TokenRequest
from specserve.runtime.engine.driver import LocalSource
from specserve.runtime.engine.head_session import HeadEngine
from specserve.runtime.engine.runner import MAX_TENTATIVE, SAVED_STATES_PER_SLOT
from specserve.runtime.engine.sampling import HostRunner
from specserve.runtime.engine.scheduler import Scheduler
from specserve.runtime.engine.session import LocalEngine
from specserve.runtime.speculation.drafters.head import DraftHead
from specserve.runtime.speculation.drafters.lookup import PromptLookup
from specserve.runtime.speculation.drafters.model import DraftModel
from specserve.runtime.speculation.loop import SpeculativeLoop


class ScriptedRunner(HostRunner):
    """Each entry of its "KV cache" is the whole context in which that token was computed.

    A pass checks that the entries that it attends to belong together, so a wrong rollback, a wrong reuse, a wrong
    accepted path or a write to another request's page fails at once. An entry is also its token's "hidden state".
    """

    kv_bytes_per_token, page_size = 1, 4

    def __init__(self, rule, vocab_size=12, max_seq_len=256, slots=4, max_branches=1, pages=None):
        self.rule, self.vocab_size, self.max_seq_len, self.slots = rule, vocab_size, max_seq_len, slots
        self.max_branches, self.pages, self.paths_moved = max_branches, pages, 0
        self.cache = {}  # by page and place in it
        self.passes = []  # for each, how many tokens of each sequence it computed

    def forward(self, segments):
        assert len({segment.slot for segment in segments}) == len(segments)
        self.passes.append([len(segment.tokens) for segment in segments])
        return [self._logits(segment) for segment in segments]

    def _logits(self, segment):
        entries, parents = self.read(segment.pages, segment.start), list(segment.parents)
        assert 1 <= segment.logit_rows <= len(segment.tokens)
        assert all(0 <= token < self.vocab_size for token in segment.tokens)
        assert len(parents) - len(set(parents)) < self.max_branches
        tree_start = segment.start + len(segment.tokens) - len(parents)
        for entry, token in enumerate(segment.tokens, segment.start):
            parent = entry - 1 if entry < tree_start else tree_start + parents[entry - tree_start]
            entries.append((*(entries[parent] if parent >= 0 else ()), token))
            assert len(entries[-1]) <= self.max_seq_len
        assert [entry[-1] for entry in entries[:tree_start]] == list(entries[tree_start - 1])
        self.write(segment.pages, segment.start, entries[segment.start :])
        return np.array([self.rule(list(context)) for context in entries[-segment.logit_rows :]], np.float32)

    def read(self, pages, count):
        size = self.page_size
        return [self.cache[pages[entry // size], entry % size] for entry in range(count)]

    def write(self, pages, start, entries):
        assert self.pages is None or max(pages) < self.pages
        for entry, value in enumerate(entries, start):
            self.cache[pages[entry // self.page_size], entry % self.page_size] = value

    def keep(self, slot, pages, start, entries):
        assert self.max_branches > 1
        self.paths_moved += 1
        held = self.read(pages, max(entries) + 1)
        self.write(pages, start, [held[entry] for entry in entries])

    def copy_pages(self, sources, destinations):
        for source, destination in zip(sources, destinations, strict=True):
            self.cache |= {(destination, place): self.cache.get((source, place)) for place in range(self.page_size)}

    @property
    def tokens_computed(self):
        return sum(map(sum, self.passes))


class ScriptedRecurrent(ScriptedRunner):
    """Its "state" is the tokens that it has absorbed, and a pass checks that its sequence goes on from that."""

    state_bytes = 1

    def __init__(self, *arguments, **keys):
        super().__init__(*arguments, **keys)
        self.states, self.notes, self.saved = {}, {}, {}

    def _logits(self, segment):
        state, notes = (self.states[segment.slot], self.notes[segment.slot]) if segment.start else ([], [])
        assert len(state) <= segment.start <= len(state) + len(notes)
        tokens = [*state, *notes][: segment.start]
        assert tokens == [entry[-1] for entry in self.read(segment.pages, segment.start)]
        tokens, absorbed = [*tokens, *segment.tokens], segment.absorbed_after(len(state))
        assert len(tokens) - absorbed <= MAX_TENTATIVE
        self.states[segment.slot], self.notes[segment.slot] = tokens[:absorbed], tokens[absorbed:]
        return super()._logits(segment)

    def keep(self, slot, pages, start, entries):
        super().keep(slot, pages, start, entries)
        first, notes = len(self.states[slot]), self.notes[slot]
        notes[start - first :] = [notes[entry - first] for entry in entries]

    def save_state(self, slot, place):
        assert 0 <= place < SAVED_STATES_PER_SLOT * self.slots
        self.saved[place] = self.states[slot]

    def load_state(self, slot, place, length):
        assert len(self.saved[place]) == length
        self.states[slot], self.notes[slot] = self.saved[place], []


def chaotic(seed, vocab_size=12):
    """Logits that depend on every token of the context."""
    return lambda context: 2 * np.random.default_rng([seed, len(context), *context]).standard_normal(vocab_size)


def contrary(rule):
    return lambda context: -rule(context)


def reciting(script, prompt_length, vocab_size):
    """Says `script` after the prompt, and then repeats its last token."""
    return lambda context: 50 * np.eye(1, vocab_size, script[min(len(context) - prompt_length, len(script) - 1)])[0]


class Stack:
    """The speculation loop over scripted runners. Only `source` needs an event loop."""

    def __init__(self, target, draft=None, *, prompt_lookup=True, methods=(), engine=LocalEngine, **settings):
        self.scheduler, self.fallbacks = Scheduler(target.slots, settings.pop("max_num_tokens", None)), []
        methods = list(methods)
        if draft and draft.is_head:
            self.draft = HeadEngine(draft, self.scheduler, getattr(draft, "timeout", None))
            methods.append(DraftHead(self.draft, draft.block_tokens, lambda: self.fallbacks.append(1)))
        elif draft:
            self.draft = LocalEngine(draft, self.scheduler, getattr(draft, "timeout", None))
            methods.append(DraftModel(self.draft, target.vocab_size, lambda: self.fallbacks.append(1)))
        self.target = engine(target, self.scheduler, getattr(target, "timeout", None))
        methods += [PromptLookup()] * prompt_lookup
        self.loop = SpeculativeLoop(self.target, methods, **{"max_draft_tokens": 8, **settings})
        self.source = LocalSource(self.loop, self.scheduler)

    async def chunks(self, token_request):
        return [chunk async for chunk in self.loop.generate(token_request)]

    def run(self, token_request):
        """The tokens, the finish reason and the chunks of one request."""
        (chunks,) = self.chunks_together([token_request])
        return joined(chunks), chunks[-1].finish_reason, chunks

    def run_together(self, token_requests):
        return list(map(joined, self.chunks_together(token_requests)))

    def chunks_together(self, token_requests):
        results = list(map(self.add, token_requests))
        self.scheduler.complete()
        return [result.result() for result in results]

    def add(self, token_request):
        return self.scheduler.add(self.chunks(token_request), token_request)

    async def served(self, token_request):
        return joined([chunk async for chunk in self.source.generate(token_request)])


def joined(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


def request(prompt, end_ids=(), max_tokens=256, **options):
    options = Options(max_tokens, **options)
    return TokenRequest(list(prompt), options, options.max_tokens, frozenset(end_ids), options.seed or 0)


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
