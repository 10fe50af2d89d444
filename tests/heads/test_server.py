"""Heads through a real Triton server. The overfitted ones were trained by `speculators` on the target's answers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from heads import layouts
from heads.loading import ANSWERS, OVERFIT, RANDOM, TARGET, TARGET_LAYERS
from specbuild import LocalClient
from specserve import Client
from support.commands import build_repository, serving

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "sure": {"type": "boolean"}},
    "required": ["name", "sure"],
    "additionalProperties": False,
}
SAMPLING = [
    {},
    {"temperature": 0.8, "seed": 3},
    {"temperature": 1.2, "top_k": 20, "repetition_penalty": 1.3, "seed": 4},
    {"json_schema": SCHEMA},
    {"regex": "(abc-[0-9]{2};)+", "temperature": 1, "seed": 5},
]


def assert_recites(client, **options):
    replies = [
        client.generate("", input_ids=each["prompt"], max_tokens=len(each["answer"]), **options) for each in ANSWERS
    ]
    assert [reply.token_ids for reply in replies] == [each["answer"] for each in ANSWERS]
    drafted, accepted = (sum(getattr(reply.speculation, key) for reply in replies) for key in ("drafted", "accepted"))
    assert accepted > 0.9 * drafted or not options  # Left to itself, the policy also tries where it may well fail.
    return accepted / sum(len(each["answer"]) for each in ANSWERS)


def assert_changes_no_text(client):
    """The prompts share prefixes, and the requests run alone and then all at once."""
    prompts = [each["prompt"] + each["answer"][:length] for each in ANSWERS[:2] for length in (0, 9)]
    asked = [{"input_ids": prompts[n % 4], "max_tokens": 20, **each} for n, each in enumerate(SAMPLING)]

    def ask(options, length):
        return client.generate("", draft_tokens=length, **options).token_ids

    plain = [ask(options, 0) for options in asked]
    assert [ask(options, 3) for options in asked] == plain
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(ask, asked * 2, [None] * len(asked) + [2] * len(asked))) == plain * 2


@pytest.mark.parametrize("case", ["eagle3", "dflash"])
def test_an_overfitted_head_has_its_drafts_accepted_and_changes_no_text(tmp_path, case):
    repository = build_repository(tmp_path, TARGET, OVERFIT / case, backend="torch", limits={"max_batch_size": 6})
    moved = shutil.move(repository, tmp_path / "moved")
    with serving(moved) as server, Client(server.url) as client:
        assert assert_recites(client, draft_tokens=3) > 0.65
        assert assert_recites(client, draft_tokens=3) > 0.65  # The prompts' hidden states now come from the cache.
        assert assert_recites(client) > 0.4
        assert_changes_no_text(client)
        assert "goes on without it" not in server.stderr


def local(head, **keys):
    return LocalClient({"backend": "torch", "target": {"model": str(TARGET)}, "draft": {"model": str(head)}, **keys})


@pytest.mark.parametrize(
    ("case", "rewrite", "options"),
    [("eagle3-plain", layouts.original_eagle3, {"pickle": True}), ("dflash", layouts.original_dflash, {})],
)
def test_the_original_layouts_are_accepted_as_often(tmp_path, case, rewrite, options):
    with local(rewrite(OVERFIT / case, tmp_path, TARGET_LAYERS, **options), limits={"max_num_tokens": 5}) as client:
        assert assert_recites(client, draft_tokens=3) > 0.65


@pytest.mark.parametrize("case", ["eagle3-window", "dflash-from-anchor"])
def test_a_random_head_changes_no_text(case, caplog):
    with local(RANDOM[case]) as client:
        assert_changes_no_text(client)
    assert not caplog.records


def test_a_request_goes_on_when_its_head_fails_or_reaches_its_own_limit(tmp_path, caplog):
    from safetensors.torch import load_file, save_file

    prompt, answer = ANSWERS[0]["prompt"], ANSWERS[0]["answer"]
    draft = {"model": str(OVERFIT / "eagle3"), "max_seq_len": len(prompt) + 9}
    repository = build_repository(tmp_path, TARGET, draft, backend="torch", speculation={"prompt_lookup": False})
    options = {"input_ids": prompt, "max_tokens": len(answer), "draft_tokens": 3}
    with LocalClient(repository) as client:
        reply = client.generate("", **options)
    assert (reply.token_ids, reply.speculation.accepted) == (answer, 6)
    assert not caplog.records

    weights = repository / json.loads((repository / "manifest.json").read_text())["head"]["path"] / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["norm.weight"].fill_(float("nan"))
    weights.unlink()  # It is a link into the cache.
    save_file(tensors, weights, metadata={"format": "pt"})
    with LocalClient(repository) as client:
        assert client.generate("", **options).token_ids == answer
    assert caplog.text.count("this request goes on without it") == 1
