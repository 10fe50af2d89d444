"""The docs' references agree with the code."""

import re
from pathlib import Path

import pytest

from specbuild.recipe.quantization import SCHEMES
from specbuild.recipe.schema import Limits, ModelSpec, Recipe, Speculation
from specbuild.store.templates import read_config
from specserve.cli import main
from specserve.client import GenerateOptions
from support.cli_reference import PAGE, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SECTIONS = {"limits": Limits, "speculation": Speculation}


def first_column(page):
    cells = re.findall(r"(?m)^\| (.+?) \|", (ROOT / "docs" / page).read_text())
    return {name for cell in cells for name in re.findall(r"`(.+?)`", cell)}


def test_every_recipe_key_option_quantization_and_output_is_listed():
    keys = {*Recipe.model_fields, *ModelSpec.model_fields} - set(SECTIONS)
    keys |= {f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields}
    assert keys == {name for name in first_column("recipe.md") if " " not in name and name != "cpu"} - {
        "convert",
        "engines",
        "--json",
    }
    assert set(GenerateOptions.__annotations__) <= first_column("client.md")
    assert set(SCHEMES) <= first_column("gpu.md")
    assert {tensor.name for tensor in read_config("public").output} <= first_column("serving.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https:)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path
        assert target.exists()
        assert not heading or f"# {heading.replace('-', ' ')}\n" in target.read_text().lower()


def test_the_command_reference_is_current():
    assert PAGE.read_text() == reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_the_docs_have_the_flags_that_they_are_given(page):
    for name, rest in re.findall(r"(?m)(?:^|`)specserve ([a-z]+)([^`#|\n]*)", page.read_text()):
        if command := main.get_command(None, name):
            parts = [command, *getattr(command, "commands", {}).values()]
            flags = {flag for part in parts for option in part.params for flag in option.opts + option.secondary_opts}
            assert set(re.findall(r" (--[\w-]+)", rest)) <= flags
        else:
            assert not rest.strip().startswith("-")
