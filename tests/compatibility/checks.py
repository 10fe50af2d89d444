"""Assertions that several of these files make."""

from dataclasses import asdict

from compatibility.deployment import GREEDY
from compatibility.pins import shapes
from compatibility.release import recorded
from specbuild import LocalClient
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment
from specserve.runtime.text.tokenizer import Tokenizer


def assert_same_answers(client, backend, **options):
    """The client describes the model, and answers greedily, as the release did."""
    then = recorded("answers")[backend]
    assert asdict(client.describe()).items() >= then["info"].items()
    for answer in then["greedy"]:
        reply = client.generate(answer["prompt"], **GREEDY, **options)
        assert (reply.token_ids, reply.text) == (answer["token_ids"], answer["text"])


def assert_same_answers_up_to_near_ties(repository):
    """For today's cpu kernels, whose float16 KV cache rounds differently from the release's float32 one."""
    then = recorded("answers")["cpu"]
    runner, tokenizer = CpuRunner(repository / "tiny/1/target", 128, 1), Tokenizer(repository / "tiny/1/tokenizer")
    with LocalClient(repository) as client:
        assert asdict(client.describe()).items() >= then["info"].items()
        for answer in then["greedy"]:
            tokens = answer["token_ids"]
            (logits,) = runner.forward([Segment(0, 0, tokenizer.encode(answer["prompt"], 127) + tokens[:-1], 16)])
            gaps = logits.max(axis=1) - logits[range(16), tokens]
            assert gaps.max() < 0.01 * logits.std()
            same = [*(gaps > 0), True].index(True)
            for length in (0, 3, None):
                assert (
                    client.generate(answer["prompt"], **GREEDY, draft_tokens=length).token_ids[:same] == tokens[:same]
                )


def assert_same_form(name, report):
    then = recorded(f"reports/{name}")
    assert list(shapes.differences(shapes.shape_of(then), shapes.shape_of(report))) == []
    for key in then.keys() & {"format", "version"}:
        assert report[key] == then[key]
