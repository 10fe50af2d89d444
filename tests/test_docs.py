"""The docs' references agree with the code."""

import re
from pathlib import Path

import pytest
import yaml

from specbuild.recipe.schema import Chat, Limits, ModelSpec, Recipe, SpeculationSection
from specbuild.recipe.trtllm_options import SCHEMES
from specbuild.store.templates import read_config
from specserve.cli.root import main
from specserve.client import GenerateOptions
from support.cli_reference import PAGE, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SECTIONS = {"chat": Chat, "limits": Limits, "speculation": SpeculationSection}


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


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """The fragments that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]+))?\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not heading or heading in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_have_a_heading_for_each_column_and_no_empty_cells(page):
    for table in re.findall(r"(?m)(?:^\|.*\n)+", prose(page)):
        rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines()]
        assert [row for row in rows if len(row) != len(rows[0]) or not all(cell.strip() for cell in row)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.+?\]\((docs/\w+\.md)\)", (ROOT / "README.md").read_text())
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


def test_the_readmes_gpu_recipe_is_the_one_that_its_commands_build():
    readme = (ROOT / "README.md").read_text()
    shown = yaml.safe_load(re.search(r"```yaml\n(.*?)```", readme, re.S)[1])
    name = re.search(r" build /recipes/(\S+)", readme)[1]
    shipped = yaml.safe_load((ROOT / "build/specbuild/recipes" / name).read_text())
    assert shown == {key: shipped[key] for key in ("backend", "target", "draft")}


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
