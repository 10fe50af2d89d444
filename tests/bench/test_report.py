"""The benchmark's arithmetic and its order of runs."""

import pytest

from specserve import DraftNode, Round
from specserve.bench.measure import Sample, Wave, measure
from specserve.bench.prompts import Prompt
from specserve.bench.report import summarize


def wave(category, decode_seconds, rounds=()):
    return Wave([Sample(category, 11, 0.5, 10, decode_seconds, list(rounds))], 0.5 + decode_seconds)


def test_rates_are_total_tokens_over_total_time():
    rounds = [Round("model", 4, 4), Round("model", 4, 1), Round("lookup", 2, 0)]
    waves = {
        "speculative": [wave("a", 0.5, rounds), wave("b", 2), wave("b", 1.5)],
        "plain": [wave(c, 2) for c in "abb"],
    }
    level = summarize(1, waves)
    assert level["speedup"] == pytest.approx(1.5)
    low, high = level["runs"]["plain"]["speedup_interval"]
    assert 1 <= low < 1.5 < high <= 4
    assert level["runs"]["speculative"]["per_token_ms"]["median"] == pytest.approx(150)
    sizes = {"tokens_per_round": 8 / 3, "nodes_per_round": 10 / 3}
    assert level["categories"]["a"] == {"requests": 1, "speedup": 4, "speedup_range": [4, 4], "acceptance": 0.5} | sizes
    assert [(row["tested"], row["acceptance"]) for row in level["acceptance_by_position"]] == [
        (3, 2 / 3),
        (2, 0.5),
        (1, 1),
        (1, 1),
    ]
    assert summarize(4, waves)["speedup"] == pytest.approx(7.5 / 5.5)  # under load, prompts count too


def test_in_a_tree_a_position_is_tested_only_where_the_accepted_path_had_a_child():
    def checked(*path):
        nodes = tuple(DraftNode(parent, "model", i in path) for i, parent in enumerate([-1, -1, -1, 0, 3]))
        return Round("model", len(nodes), len(path), tree=nodes)

    rounds = [checked(), checked(1), checked(0), checked(0, 3)]
    level = summarize(1, {"speculative": [wave("a", 1, rounds)], "plain": [wave("a", 2)]})
    assert [(row["tested"], row["acceptance"]) for row in level["acceptance_by_position"]] == [
        (4, 0.75),
        (2, 0.5),
        (1, 0),
    ]
    assert (level["tokens_per_round"], level["nodes_per_round"]) == (2, 5)


def test_contenders_take_turns_to_go_first_on_the_same_prompts():
    order = []

    def contender(name):
        return lambda prompt: order.append(name + prompt.category) or [(1, None), (2, None)]

    waves = measure({name: contender(name) for name in "ab"}, [Prompt([], str(n)) for n in range(3)], 1)
    assert order == ["a0", "b0", "b1", "a1", "a2", "b2"]
    assert (waves["a"][0].samples[0].tokens, waves["a"][0].samples[0].decode_tokens) == (3, 2)
