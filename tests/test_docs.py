"""The docs' references agree with the code."""

import re
from pathlib import Path

import pytest

from specbuild.recipe.quantization import SCHEMES
from specbuild.recipe.schema import Chat, Limits, ModelSpec, Recipe, Speculation
from specbuild.store.templates import read_config
from specserve.cli import main
from specserve.client import GenerateOptions
from support.cli_reference import PAGE, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SECTIONS = {"chat": Chat, "limits": Limits, "speculation": Speculation}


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


def unknown_usage(text):
    """The commands, subcommands and flags in a page's code that do not exist."""
    blocks = re.findall(r"(?ms)^```(?:sh|yaml)\n(.*?)^```", text)
    spans = re.findall(r"`([^`]+)`", re.sub(r"(?ms)^```.*?^```", "", text))
    code = "\n".join([*(block.replace("\\\n", " ") for block in blocks), *(" ".join(span.split()) for span in spans)])
    for name, rest in re.findall(r"(?:^|[\s(])specserve +([a-z][\w-]*)([^#|&;\n]*)", code):
        if not (command := main.get_command(None, name)):
            yield name
            continue
        if hasattr(command, "commands") and (word := re.match(r" +([a-z][\w-]*)", rest)):
            if word[1] not in command.commands:
                yield word[1]
            command = command.commands.get(word[1], command)
        flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        yield from (flag for flag in re.findall(r" (--[\w-]+)", rest) if flag not in {*flags, "--help"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_the_docs_exist_and_have_the_flags_that_they_are_given(page):
    assert list(unknown_usage(page.read_text())) == []


def test_an_unknown_command_subcommand_or_flag_is_found():
    page = "specserve builds. Run `specserve biuld r` or `specserve cache\nclean`.\n"
    page += "```sh\nspecserve serve r \\\n  --prot 1\n```\n"
    assert sorted(unknown_usage(page)) == ["--prot", "biuld", "clean"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_files_that_the_docs_name_exist(page):
    files = [f"/{path.relative_to(ROOT)}" for top in ("build", "serve", "tests") for path in (ROOT / top).rglob("*.py")]
    named = re.findall(r"[` ]([\w/]+/\w+\.py)\b", page.read_text())
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
