"""The recipe's `chat`, and what `check` and a build make of it and of generation_config.json."""

import json
from dataclasses import replace

import pytest
import yaml

from specbuild import LocalClient
from specbuild.errors import RecipeError
from specbuild.recipe import load_recipe
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.loading import load_generator
from support import talkers
from support.answers import CLOCK, HI, reply_of
from support.checkpoints import END, EOT, TEMPLATE, write_checkpoint, write_tokenizer
from support.commands import build_repository, cli, write_recipe
from support.templates import FAMILIES, write_family

THINKING = FAMILIES["qwen"][0]


def check(tmp_path, template=TEMPLATE, status=0, **keys):
    target = write_tokenizer(write_checkpoint(tmp_path / "target", weights=False), template=template)
    return cli("check", write_recipe(tmp_path, target, **keys), status=status).stdout


def test_check_says_which_formats_it_found_or_was_given(tmp_path):
    target = write_family(write_checkpoint(tmp_path / "qwen", weights=False), "qwen")
    assert (
        "Its format for tool calls is hermes, and for reasoning think."
        in cli("check", write_recipe(tmp_path, target)).stdout
    )
    recipe = write_recipe(tmp_path, target, chat={"tool_format": "smollm2", "reasoning_format": "none"})
    report = json.loads(cli("check", recipe, "--json").stdout)
    assert (report["tool_format"], report["reasoning_format"]) == ("smollm2", None)
    assert "in a format that is not known" in check(tmp_path, TEMPLATE + "{{ tools }}")


@pytest.mark.parametrize(
    ("template", "chat", "status", "message"),
    [
        (TEMPLATE, {"template": "{{ a }}\n{% for %}"}, 1, "chat.template does not compile"),
        (None, {"tool_format": "hermes"}, 1, "Name one as chat.template"),
        (TEMPLATE, {"tool_format": "gpt-oss", "reasoning_format": "think"}, 1, "mix with no other format"),
        (THINKING, {"template_kwargs": {"enable_thinkin": False}}, 1, "the nearest name is 'enable_thinking'"),
        (THINKING, {"template_kwargs": {"thinking": False}}, 1, "'thinking', which the template never reads"),
        (TEMPLATE, {"template_kwargs": {"content": "a"}}, 1, "never reads. Remove it."),
        (THINKING + "{{ bos_token }}", {"template_kwargs": {"enable_thinking": False, "bos_token": ""}}, 0, "can be"),
    ],
)
def test_check_finds_faults_in_the_chat_section(tmp_path, template, chat, status, message):
    assert message in check(tmp_path, template, status, chat=chat)


def test_the_token_that_closes_a_turn_ends_an_answer_though_no_file_names_it(tmp_path):
    script = ["<|plain|>", "Yes", "<|done|>", "And on", "<|end|>"]
    template = talkers.TEMPLATE.replace("<|end|>", "<|done|>")
    target = talkers.write_talker(tmp_path / "target", [script], template=template)
    assert "ends an answer with '<|done|>'" in cli("check", write_recipe(tmp_path, target)).stdout
    repository = build_repository(tmp_path, target)
    stored = replace(Manifest.read(repository), end_ids=[END])  # as in a repository from before the token was added
    generator = load_generator(repository, stored, None)
    try:
        reply = reply_of(generator, max_tokens=9)
    finally:
        generator.close()
    assert (reply.text, reply.finish_reason) == ("Yes", "stop")


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ({"template": "missing.jinja"}, "neither a Jinja template nor a file"),
        ({"template": "recipe.yaml"}, "holds no Jinja template"),
        ({"template_kwargs": {"tools": []}}, "sets tools, which each request decides"),
        ({"tool_format": "qwen"}, "'hermes', 'llama3', 'mistral', 'gpt-oss' or 'smollm2'"),
    ],
)
def test_a_bad_chat_section_is_refused_with_its_line(tmp_path, chat, message):
    with pytest.raises(RecipeError, match=rf"recipe.yaml:\d+: chat\..*{message}"):
        load_recipe(write_recipe(tmp_path, "org/model", chat=chat))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_reads_the_same_however_it_was_saved_and_goes_into_a_deployment(tmp_path, encoding):
    template = "{{ messages[0].content }}\né: "
    (tmp_path / "mine.jinja").write_text(template, encoding, newline="\r\n")
    (tmp_path / "mine.json").write_text(json.dumps({"chat_template": template}), encoding)
    for name in ("mine.jinja", "mine.json"):
        recipe = write_recipe(tmp_path, "org/model", chat={"template": name})
        assert load_recipe(recipe).chat.template == template
    (config,) = (
        each
        for each in yaml.safe_load_all(cli("deploy", recipe, "--no-plan", "--allow-anonymous").stdout)
        if each["kind"] == "ConfigMap"
    )
    assert yaml.safe_load(config["data"]["recipe.yaml"])["chat"]["template"] == template


def test_variables_keep_their_types_and_a_template_its_whitespace_in_a_recipe_and_its_deployment(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "backend: cpu\ntarget: {model: org/model}\nchat:\n  template: |\n    User:\t{{ messages }}  \n    \tNext\n"
        "  template_kwargs: {a: false, b: True, c: 'false', d: [3, 0.5, null], e: 2025-01-31, f: 007, g: 1:30}\n"
    )
    chat = load_recipe(recipe).chat
    assert chat.template == "User:\t{{ messages }}  \n\tNext\n"
    assert json.dumps(list(chat.template_kwargs.values())) == (
        '[false, true, "false", [3, 0.5, null], "2025-01-31", "007", "1:30"]'
    )
    (config,) = (
        each
        for each in yaml.safe_load_all(cli("deploy", recipe, "--no-plan", "--allow-anonymous").stdout)
        if each["kind"] == "ConfigMap"
    )
    recipe.write_text(config["data"]["recipe.yaml"])
    assert load_recipe(recipe).chat == chat


def test_a_repository_keeps_the_template_its_variables_the_formats_and_the_models_defaults(tmp_path):
    target = write_checkpoint(tmp_path / "target")
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 7, "max_new_tokens": 5, "eos_token_id": EOT}
    (target / "generation_config.json").write_text(json.dumps(defaults))
    chat = {"template": FAMILIES["r1"][0] + "{{ day }}", "template_kwargs": {"day": "today"}, "tool_format": "llama3"}
    recipe = write_recipe(tmp_path, target, chat=chat)
    assert "default to temperature 0.6, top_k 20, from generation_config.json" in cli("check", recipe).stdout
    with LocalClient(recipe) as client:
        info = client.describe()
        assert (info.tool_format, info.reasoning_format) == ("llama3", "think")
        assert info.generation_defaults == {"temperature": 0.6, "top_k": 20}
        assert client.detokenize(client.tokenize(HI, tools=[CLOCK])).endswith("<think>\ntoday")
