"""What a prediction gains when it is the answer with three small changes, and costs when it is wrong.

python tests/benchmarks/predicted_outputs.py HOST:PORT [PROMPTS] [MAX_TOKENS]

The prompts hold no part of their answers, so only the prediction can supply them. Every run must give the same tokens.
"""

import random
import re
import sys

from specserve import Client
from specserve.bench.measure import measure
from specserve.bench.prompts import Prompt
from specserve.bench.report import PLAIN, SPECULATIVE, summarize

QUESTIONS = [
    ("code", "Write a Python class for a doubly linked list, with methods to insert, remove, find and reverse."),
    ("prose", "Explain in five paragraphs how a refrigerator keeps food cold."),
    ("code", "Write an HTML page with a form for booking a table at a restaurant, with at least eight fields."),
    ("prose", "Write a long letter to a new colleague about how to prepare for their first week."),
    ("code", "Write ten unit tests in Python for a function named parse_date."),
    ("prose", "Tell a story of about 400 words about a lighthouse keeper who finds a map."),
]
RIGHT, WRONG, WITHOUT = "three changes", "wrong", "no prediction"


def with_three_changes(text, seed):
    """Two words are inserted, two are deleted and one is replaced, each somewhere in its own third of the text."""
    words, chance = re.findall(r"\s*\S+", text), random.Random(seed)
    changes, third = chance.sample([(0, [" quite", " new"]), (2, []), (1, [" other"])], 3), len(words) // 3
    for number, (deleted, inserted) in reversed(list(enumerate(changes))):
        at = number * third + chance.randrange(third)
        words[at : at + deleted] = inserted
    return "".join(words)


def contender(client, answers, predictions=None, **options):
    def answer(prompt):
        tokens, prediction = [], predictions and predictions[prompt.text]
        for chunk in client.stream(prompt.messages, prediction=prediction, reuse_prefix=False, **options):
            tokens += chunk.token_ids
            yield len(chunk.token_ids), chunk.round
        assert tokens == answers[prompt.text].token_ids

    return answer


def main(url, count=6, max_tokens=300):
    prompts = [Prompt([{"role": "user", "content": text}], kind) for kind, text in QUESTIONS[: int(count)]]
    options = {"max_tokens": int(max_tokens), "reasoning_effort": "none"}
    with Client(url) as client:
        if not client.describe().reasoning_format:
            del options["reasoning_effort"]
        answers = {prompt.text: client.generate(prompt.messages, **options) for prompt in prompts}
        texts = [reply.text for reply in answers.values()]
        right = {key: with_three_changes(reply.text, key) for key, reply in answers.items()}
        wrong = dict(zip(answers, texts[1:] + texts[:1], strict=True))  # the answer to another prompt
        waves = measure(
            {
                RIGHT: contender(client, answers, right, **options),
                WRONG: contender(client, answers, wrong, **options),
                WITHOUT: contender(client, answers, **options),
                PLAIN: contender(client, answers, draft_tokens=0, **options),
            },
            prompts,
            1,
        )
    print(f"Answers of {', '.join(str(len(reply.token_ids)) for reply in answers.values())} tokens")
    for name, other in ((RIGHT, PLAIN), (WITHOUT, PLAIN), (WRONG, WITHOUT)):
        runs = summarize(1, {SPECULATIVE: waves[name], PLAIN: waves[other]})["runs"]
        ours, theirs = runs[SPECULATIVE], runs[PLAIN]
        samples = [wave.samples[0] for wave in waves[name]]
        tokens = sum(sample.tokens for sample in samples)
        passes = tokens - sum(each.accepted for sample in samples for each in sample.rounds)
        print(
            "{} against {}: decoding {:.2f}x ({:.2f} to {:.2f}), ".format(
                name, other, theirs["speedup"], *theirs["speedup_interval"]
            )
            + f"whole requests {ours['total_tokens_per_second'] / theirs['total_tokens_per_second']:.2f}x, "
            f"{ours['decode_tokens_per_second']:.1f} tokens/s, {tokens / passes:.2f} tokens a pass of the target"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
