"""lm-eval scores one multiple-choice task through /v1/completions and through transformers, and they are compared.

It runs in the clients' own environment, and finds the server through OPENAI_BASE_URL. Its argument is the hub id.
"""

import os
import sys
from importlib.metadata import version

import datasets
import lm_eval

MODEL = sys.argv[1]
TOLERANCE = 0.05  # in the log-likelihood of an answer. The cpu backend's KV cache is float16.
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Iceland": "Reykjavík",
    "Australia": "Canberra",
    "Türkiye": "Ankara",
    "Canada": "Ottawa",
    "Colombia": "Bogotá",
    "Mongolia": "Ulaanbaatar",
    "Moldova": "Chișinău",
    "Peru": "Lima",
}


def questions():
    """The model knows most capitals and few products, so the score is neither 0 nor 1."""
    cities = list(CAPITALS.values()) * 2
    for index, country in enumerate(CAPITALS):
        yield f"What is the capital of {country}?", cities[index : index + 4]
    for number in range(12, 22):
        yield f"What is {number} times 7?", [str(number * 7 + error) for error in (0, -7, 2, 10)]


def score(model, arguments):
    rows = [{"question": question, "choices": choices} for question, choices in questions()]
    task = {
        "task": "local",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    found = lm_eval.simple_evaluate(model, arguments, [task], batch_size=4, device="cpu", bootstrap_iters=0)
    samples = sorted(found["samples"]["local"], key=lambda sample: sample["doc_id"])
    metrics = {name: found["results"]["local"][f"{name},none"] for name in ("acc", "acc_norm")}
    print(model, metrics)
    return metrics, [answer for sample in samples for answer in sample["filtered_resps"]]


print(f"lm-eval {version('lm-eval')}, transformers {version('transformers')}")
ours, our_answers = score("local-completions", f"model={MODEL},base_url={os.environ['OPENAI_BASE_URL']}/completions")
theirs, their_answers = score("hf", f"pretrained={MODEL},dtype=float32")
pairs = list(zip(our_answers, their_answers, strict=True))
gap = max(abs(one[0] - other[0]) for one, other in pairs)
same = sum(one[1] == other[1] for one, other in pairs)
print(f"Of {len(pairs)} answers, {same} agree on being greedy, and log-likelihoods differ by at most {gap:.2g}.")
sys.exit(ours != theirs or gap > TOLERANCE or same < len(pairs))
