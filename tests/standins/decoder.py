"""How the `tensorrtllm` stand-in turns one request's logits into tokens, by the rules of upstream's kernels."""

import numpy as np


def require(condition, message):
    if not condition:
        raise ValueError(message)


def scalars(inputs):
    return {name: value.item() for name, value in inputs.items() if value.size == 1 and "_ids" not in name}


class Decoder:
    def __init__(self, inputs, vocab_size, padded_vocab_size, logits_dtype, neighbour=None):
        """`neighbour` is the sequence of another request, whose place in the batch this one takes after one token."""
        self.neighbour, self.length = neighbour, inputs["input_ids"].size
        self.verifies = "draft_input_ids" in inputs
        self.given, self.largest = scalars(inputs), float(np.finfo(logits_dtype).max)
        self.random = np.random.default_rng(self.given.get("seed", 0))  # afresh for every request
        self.banned, self.bias = [], np.zeros(vocab_size)
        if "bad_words_list" in inputs:
            self.banned, offsets = inputs["bad_words_list"][0].tolist()
            require(offsets == list(range(1, len(offsets) + 1)), "the stand-in takes one-token words only")
        if "embedding_bias" in inputs:
            bias = inputs["embedding_bias"]
            require(bias.dtype == np.float32, "embedding_bias must be FP32")
            require(bias.shape == (1, vocab_size), "The embedding bias shape is not as expected")
            require(vocab_size == padded_vocab_size, "Incompatible buffer sizes")  # It is copied to a padded row.
            with np.errstate(over="ignore"):
                self.bias = bias[0].astype(logits_dtype)  # One bias serves every step, and every draft's row.

    def decide(self, rows, context, drafts, draft_logits):
        made = []
        for position, logits in enumerate(rows):
            target = self.distribution(logits, context + made)
            draft = drafts[position] if position < len(drafts) else None
            if draft is not None and draft_logits is not None:
                proposed = softmax(draft_logits[0, position].astype(np.float64))[: len(target)]  # no temperature
                accepted = target[draft] > self.random.random() * proposed[draft]
                target = np.maximum(target - proposed, 0)
            else:  # by ids alone: after a mismatch it draws again from everything, which is biased
                accepted = draft is not None and self.draw(target) == draft
            if not accepted:
                return [*made, self.draw(target)]
            made.append(draft)
        raise AssertionError("the last row has no draft")

    def draw(self, weights):
        """One uniform number picks from the running sum."""
        sums = weights.cumsum()
        return int(sums.searchsorted(self.random.random() * sums[-1], side="right"))

    def distribution(self, logits, context):
        given = self.given
        temperature, top_k, top_p = (
            given.get("temperature", 1),
            given.get("runtime_top_k"),
            given.get("runtime_top_p", 0),
        )
        require(temperature >= 0 and top_p <= 1 and (top_k or 0) >= 0, "bad sampling option")
        if temperature == 0:  # greedy only if a top-k was sent
            temperature, top_k = 1, top_k if top_k is None else 1
        if not top_k and top_p <= 0:  # greedy whatever the temperature
            top_k = 1
        scores = (logits.astype(np.float64) + self.bias[: len(logits)]) / (
            1 if temperature == 1 else temperature + 1e-6
        )
        # The counts are made afresh for a request's first token, and are then kept by its place in the batch.
        counted = [*self.neighbour, context[-1]] if self.neighbour and len(context) > self.length else context
        counts, repetition = np.bincount(counted, minlength=len(logits)), given.get("repetition_penalty", 1)
        penalized = np.where(scores < 0, scores * repetition, scores / repetition) - given.get("presence_penalty", 0)
        scores = np.where(counts > 0, penalized - given.get("frequency_penalty", 0) * counts, scores)
        scores = np.minimum(np.maximum(scores, -self.largest), self.largest)
        scores[[token for token in self.banned if token < len(scores)]] = -np.inf
        order = np.argsort(-scores, kind="stable")[: min(top_k, 1024) if top_k else None]
        chances = softmax(scores[order])
        below = np.maximum((top_p if top_p > 0 else 2) - (np.cumsum(chances) - chances), 0)
        # A verification keeps whole tokens. Plain decoding draws a number below top_p, which clips the last one.
        chances = np.where(below > 0, chances, 0) if self.verifies else np.minimum(chances, below)
        result = np.zeros(len(scores))
        result[order] = chances / chances.sum()
        return result


def softmax(scores):
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()
