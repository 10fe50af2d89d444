"""Our heads against the logits that `speculators` computed for the same weights. The taps are our own target's."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from heads import layouts
from heads.loading import RANDOM, TARGET_LAYERS, changed, runner_for
from specserve.runtime.api.options import Options
from specserve.runtime.backends.torch.checkpoint import ModelError
from specserve.runtime.engine.runner import Segment
from specserve.runtime.engine.sampling import gumbel_noise

TARGET_SLOT = 2
TARGET_PAGES = (7, 2, 5, 4)


def assert_close(found, expected):
    """Even two loads of one head can differ by 1e-5, since each times its linear layers and keeps the faster kind."""
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def our_logits(head, target, tokens, beside=0):
    """The rows that the fixtures hold. The head catches up in two passes, `beside` a sequence of another length."""
    target.run([Segment(TARGET_SLOT, 0, tokens, 1, pages=TARGET_PAGES)])

    def rows(start, end, **fields):
        own = Segment(1, start, tokens[start:end], 1, target_pages=TARGET_PAGES, **fields)
        others = [Segment(0, 0, tokens[:beside], 0, target_pages=TARGET_PAGES)] if beside else []
        return head.forward([*others, own])

    head.forward([Segment(1, 0, tokens[:7], 0, target_pages=TARGET_PAGES)])
    if head.block_tokens:
        return rows(7, len(tokens), block=head.block_tokens).cpu()
    known = len(tokens) - 2
    steps = [rows(7, known), *(rows(known + n, known + n + 1, parents=range(-1, n)) for n in (0, 1))]
    return torch.cat(steps).cpu()


def drafted_part(folder, logits):
    offsets = load_file(folder / "model.safetensors").get("d2t")
    return logits if offsets is None else logits[:, offsets + torch.arange(len(offsets))]


@pytest.mark.parametrize("case", RANDOM)
@pytest.mark.parametrize("beside", [0, 19])
def test_logits_are_those_of_speculators(tapped, case, beside):
    expected = load_file(RANDOM[case] / "expected.safetensors")
    ours = our_logits(runner_for(RANDOM[case], tapped), tapped, expected["tokens"].tolist(), beside)
    assert_close(drafted_part(RANDOM[case], ours), expected["logits"])
    assert (ours > -1000).sum(dim=1).unique().tolist() == [expected["logits"].shape[1]]


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("eagle3-norm-output", {"norm_output": False}),
        ("eagle3-norm-before-residual", {"norm_before_residual": False}),
        ("eagle3-plain", {"eagle_aux_hidden_state_layer_ids": [3, 5, 6]}),
        ("eagle3-plain", {"layers": {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}}),
        ("eagle3-window", {"layers": {"sliding_window": 7}}),
        ("dflash-window", {"layers": {"sliding_window": 5}}),
        ("dflash-non-causal", {"sliding_window_non_causal": False}),
        ("dflash-plain", {"mask_token_id": 1}),
    ],
)
def test_the_comparison_notices_a_setting_that_is_misread(tmp_path, tapped, case, change):
    expected, head = (
        load_file(RANDOM[case] / "expected.safetensors"),
        changed(RANDOM[case], tmp_path / "head", **change),
    )
    ours = our_logits(runner_for(head, tapped), tapped, expected["tokens"].tolist())
    assert (drafted_part(head, ours) - expected["logits"]).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("case", "rewrite", "options"),
    [
        ("eagle3-plain", layouts.original_eagle3, {}),
        ("eagle3-plain", layouts.original_eagle3, {"pickle": True}),
        ("eagle3-narrow", layouts.original_eagle3, {}),
        ("dflash-plain", layouts.original_dflash, {}),
        ("dflash-plain", layouts.original_dflash, {"nested_block_size": True}),
    ],
)
def test_both_layouts_of_a_head_give_the_same_logits(tmp_path, tapped, case, rewrite, options):
    tokens = load_file(RANDOM[case] / "expected.safetensors")["tokens"].tolist()
    folders = RANDOM[case], rewrite(RANDOM[case], tmp_path, TARGET_LAYERS, **options)
    theirs, original = (our_logits(runner_for(folder, tapped), tapped, tokens) for folder in folders)
    assert_close(original, theirs)


def test_in_the_original_layout_each_row_of_a_block_has_a_window_of_its_own(tmp_path, tapped):
    """Row n sees what speculators' fixed window shows if that is n + 1 shorter. With one layer, that is all."""

    def windowed(head, name, window):
        layers = {"layer_types": ["sliding_attention"], "sliding_window": window}
        return our_logits(runner_for(changed(head, tmp_path / name, layers), tapped), tapped, list(range(20)))

    one_layer = RANDOM["dflash-yarn-gelu"]
    moving = windowed(layouts.original_dflash(one_layer, tmp_path / "flat", TARGET_LAYERS), "moving", 9)
    fixed = [windowed(one_layer, f"fixed-{row}", 8 - row)[row - 1] for row in (1, 2, 3)]
    assert_close(moving, torch.stack(fixed))


def test_a_mixed_batch_gives_each_request_the_rows_that_it_gets_alone(tapped):
    """One request is in the middle of a chain, one begins a round, and one reads its prompt."""
    head, tokens = runner_for(RANDOM["eagle3-window"], tapped), list(range(60))
    tapped.run([Segment(0, 0, tokens, 1)])
    starts = [Segment(0, 0, tokens[:5], 1), Segment(1, 0, tokens[:30], 1)]
    segments = [Segment(0, 5, [77], 1, [-1]), Segment(1, 30, tokens[30:33], 1), Segment(2, 0, tokens, 1)]

    def rows(batches):
        head.run(starts)
        outputs = [each for batch in batches for each in head.run([replace(s, candidates=3) for s in batch])]
        return torch.tensor([output.rows[0].candidates for output in outputs])

    assert_close(rows([segments]), rows([[each] for each in segments]))


def test_each_row_of_a_block_is_drawn_with_the_noise_of_its_own_position(tapped):
    head, tokens, options = runner_for(RANDOM["dflash-plain"], tapped), list(range(20)), Options(temperature=30)
    logits = our_logits(head, tapped, tokens).numpy()
    segment = Segment(1, 7, tokens[7:], 1, options=options, seed=9, target_pages=TARGET_PAGES, block=3)
    expected = [int((row / 30 + gumbel_noise(9, 20 + n, len(row))).argmax()) for n, row in enumerate(logits)]
    assert [row.token for row in head.run([segment])[0].rows] == expected != logits.argmax(1).tolist()


def test_a_trimmed_head_without_an_lm_head_takes_the_targets_rows(tmp_path, tapped):
    head, tokens = changed(RANDOM["eagle3-plain"], tmp_path / "head"), list(range(20))
    tensors = {name: tensor.clone() for name, tensor in load_file(head / "model.safetensors").items()}
    tensors["lm_head.weight"] = tapped.tables[1].cpu()[tensors["t2d"]]
    save_file(tensors, head / "model.safetensors")
    stored = our_logits(runner_for(head, tapped), tapped, tokens)
    save_file({name: each for name, each in tensors.items() if name != "lm_head.weight"}, head / "model.safetensors")
    assert_close(our_logits(runner_for(head, tapped), tapped, tokens), stored)


def test_only_the_original_dflash_takes_the_targets_embeddings_scaled(tmp_path, tapped, monkeypatch):
    """z-lab's code calls the target's embedding layer, which on Gemma has a factor. speculators copies the weights."""
    folders = RANDOM["dflash-plain"], layouts.original_dflash(RANDOM["dflash-plain"], tmp_path / "flat", TARGET_LAYERS)
    own = changed(folders[0], tmp_path / "own")
    scaled = {"embed_tokens.weight": 4 * tapped.tables[0].cpu()}
    save_file(load_file(folders[0] / "model.safetensors") | scaled, own / "model.safetensors")
    expected = [our_logits(runner_for(each, tapped), tapped, list(range(20))) for each in (folders[0], own)]
    monkeypatch.setattr(tapped._lm.get_input_embeddings(), "embed_scale", torch.tensor(4.0), raising=False)
    found = [our_logits(runner_for(each, tapped), tapped, list(range(20))) for each in folders]
    assert_close(found, expected)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code_and_its_tensors_are_checked_as_it_loads(tmp_path, tapped):
    head = layouts.original_eagle3(RANDOM["eagle3-plain"], tmp_path / "head", TARGET_LAYERS, pickle=True)
    tensors = torch.load(head / "pytorch_model.bin")
    torch.save(tensors | {"extra": Payload(tmp_path / "ran")}, head / "pytorch_model.bin")
    with pytest.raises(ModelError, match="holds more than tensors"):
        runner_for(head, tapped)
    assert not (tmp_path / "ran").exists()
    torch.save(tensors | {"fc.weight": torch.zeros(32, 160)}, head / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"fc.weight in the shape \[32, 160\], where its config means \[32, 96\]"):
        runner_for(head, tapped)
    torch.save(tensors | {"fc.weight": tensors["fc.weight"].to(torch.int8)}, head / "pytorch_model.bin")
    with pytest.raises(ModelError, match="not quantized"):
        runner_for(head, tapped)


def test_a_d2t_of_ids_instead_of_offsets_is_refused(tmp_path, tapped):
    head = changed(RANDOM["eagle3-plain"], tmp_path / "head")
    tensors = load_file(head / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + torch.arange(len(tensors["d2t"]))}, head / "model.safetensors")
    with pytest.raises(ModelError, match="the target's id minus the head's"):
        runner_for(head, tapped)
