"""Each cell of the table in docs/models.md is what `check` says of that family's tiny checkpoint with each drafter."""

import re
from contextlib import suppress
from pathlib import Path

import pytest

from specbuild.errors import RecipeError
from specbuild.models.config import FAMILIES
from specbuild.pipeline import Build
from specbuild.recipe import parse_recipe
from specserve.runtime.backends import BACKENDS
from support.current_models import CURRENT, SMALL, write_assistant, write_current, write_small
from support.families import family_config, write_family
from support.fitted_heads import write_head_for

pytestmark = pytest.mark.full

# The families that stand for each row.
ROWS = {
    "Qwen3.5 and later": ["qwen3.5"],
    "The same with experts": ["qwen3.5-moe"],
    "Nemotron 3": ["nemotron-3"],
    "LFM2": ["lfm2"],
    "GLM-5": ["glm-5"],
    "DeepSeek V4": ["deepseek-v4"],
    "Gemma 4": ["gemma-4"],
    "gpt-oss": ["gpt-oss"],
    "Llama 4": ["llama-4"],
    "Ministral 3": ["mistral-3"],
    "Llama 2 and 3, Qwen3": ["llama", "qwen3"],
    "Qwen3 MoE": ["qwen3_moe"],
    "Qwen2, Mistral 7B": ["qwen2", "mistral"],
    "SmolLM3": ["smollm3"],
    "Phi-3 and 4": ["phi3"],
    "Qwen2 MoE": ["qwen2_moe"],
    "Gemma 3": ["gemma3_text"],
    "Mixtral": ["mixtral"],
    "Gemma 2": ["gemma2"],
    "Granite 3": ["granite"],
}
HEADS = {"EAGLE-3": "eagle3", "DFlash": "dflash", "DSpark": "dspark"}


def table():
    """The page's first table, as each row's cells by their backend."""
    lines = re.search(r"(^\|.*\n)+", (Path(__file__).parents[1] / "docs/models.md").read_text(), re.MULTILINE)[0]
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines.splitlines())
    return {name: dict(zip(header[1:], cells, strict=True)) for name, *cells in rows}


def write_models(folder, family, draft):
    """Write the target, and return the recipe's `draft` for each drafter, by its name in the table."""
    if family in CURRENT:
        write_current(folder / "target", family)
    elif family in SMALL:
        write_small(folder / "target", family)
    else:  # Qwen3 is published without YaRN.
        plain = {"rope_parameters": None, "max_position_embeddings": 256} if family == "qwen3" else {}
        write_family(folder / "target", family_config(family, **plain))
    drafts = {"lookup": None, "draft": {"model": str(draft)}, "MTP": {"method": "mtp"}}
    if family in CURRENT and CURRENT[family].drafter == "assistant":
        write_assistant(folder / "assistant")
        drafts["assistant"] = {"model": str(folder / "assistant")}
    for name, method in HEADS.items():
        drafts[name] = {"model": str(write_head_for(folder / "target", folder / method, method))}
    return drafts


def cell(target, drafts, backend):
    now, later = [], []
    for name, draft in drafts.items():
        recipe = {"backend": backend, "target": {"model": str(target)}, "limits": {"max_seq_len": 128}}
        recipe |= ({"draft": draft} if draft else {}) | ({} if backend == "cpu" else {"gpu": "B200"})
        with suppress(RecipeError):
            findings = Build(parse_recipe(recipe)).findings()
            said = " ".join(each.message for each in findings)
            if all(each.level != "error" for each in findings):
                now += ["no drafter"] * ("Prompt lookup is off" in said)
                (later if re.search("release in the default image|Prompt lookup is off", said) else now).append(name)
    lists = [", ".join(names).replace(", ".join(HEADS), "heads") for names in (now, later)]
    return "; ".join(filter(None, [lists[0], later and f"later: {lists[1]}"])) or "No"


def test_it_has_every_family_and_backend():
    assert list(table()) == list(ROWS)
    assert {family for families in ROWS.values() for family in families} == {*CURRENT, *FAMILIES, "smollm3"}
    assert all(cells.keys() == BACKENDS.keys() for cells in table().values())


@pytest.mark.parametrize(("row", "family"), [(row, family) for row, families in ROWS.items() for family in families])
def test_a_row_is_what_check_says(tmp_path, tiny_draft, row, family):
    drafts = write_models(tmp_path, family, tiny_draft)
    assert {backend: cell(tmp_path / "target", drafts, backend) for backend in BACKENDS} == table()[row]
