"""The work of turning a request into tokens is bounded, whichever part of the request is large."""

import json
import random
import re

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken

from specserve import InvalidRequest
from specserve.runtime.api.errors import ContextLengthExceeded
from specserve.runtime.text import controls
from specserve.runtime.text.chat import conversation, messages
from specserve.runtime.text.chat import template as chat
from specserve.runtime.text.chat.template import ChatTemplate
from specserve.runtime.text.tokenizer import Tokenizer
from support.answers import HI, options_of
from support.checkpoints import byte_tokenizer, write_tokenizer

LONG = "x" * 100_000


def encode(tokenizer, prompt=HI, limit=999, **options):
    return tokenizer.encode_request(prompt, options_of(options), limit).ids


def calling(*arguments):
    calls = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    return [*HI, {"role": "assistant", "tool_calls": calls}]


def tools_with(parameters):
    return [{"name": "f", "parameters": parameters}]


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized."""
    sizes, token_ids = [], controls.token_ids
    monkeypatch.setattr(controls, "token_ids", lambda *given: sizes.append(len(given[1])) or token_ids(*given))
    return sizes


@pytest.mark.parametrize(("prompt", "unit"), [(HI * 1025, "messages"), (calling(*["{}"] * 1025), "tool calls")])
def test_more_turns_than_tokens_are_refused_before_rendering(family, monkeypatch, prompt, unit):
    tokenizer = family("qwen")
    monkeypatch.delattr(ChatTemplate, "render")
    with pytest.raises(ContextLengthExceeded, match=f"has 1025 {unit}"):
        encode(tokenizer, prompt)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("magistral", {"prompt": [HI[0] | {"reasoning": LONG}]}),
        ("qwen", {"prompt": [HI[0] | {"role": LONG}]}),
        ("qwen", {"prompt": calling(json.dumps({"a": LONG}))}),
        ("qwen", {"tools": tools_with({"title": LONG})}),
        ("gpt-oss", {"chat_template_kwargs": {"reasoning_effort": LONG}}),
    ],
    ids=["reasoning", "role", "arguments", "tools", "variable"],
)
def test_whatever_the_template_writes_counts_and_is_never_tokenized(family, tokenized, name, given):
    with pytest.raises(ContextLengthExceeded, match="template makes more than"):
        encode(family(name), **given)
    assert not tokenized


def test_what_the_template_leaves_out_does_not_count_against_the_context(family):
    assert encode(family("qwen"), [HI[0] | {"reasoning": LONG * 20, "extra": [LONG]}]) == encode(family("qwen"))


def test_the_marks_in_spelled_control_tokens_do_not_count_as_the_templates_text(family):
    assert len(encode(family("qwen"), [HI[0] | {"content": "<|end|>" * 9000}], 63_100)) > 63_000


@pytest.mark.parametrize(
    ("template", "variables"),
    [
        ("{% for _ in range(n or 0) %}{% for _ in range(n) %}text{% endfor %}{% endfor %}", {"n": 1000}),
        ("{{ ('-' * (n or 0)) | length }}", {"n": 10**6}),
        ("{{ (n or 0) | tojson(indent=4) | length }}", {"n": [[[[[[[[[[0] * 9000]]]]]]]]]}),
        ("{{ 1 | tojson(indent=n or 0) | length }}", {"n": 10**6}),
    ],
    ids=["loops", "repetition", "nesting", "indent"],
)
def test_a_variable_cannot_make_a_template_build_a_huge_text(tmp_path, template, variables):
    with pytest.raises(ContextLengthExceeded, match="template makes more than"):
        encode(Tokenizer(write_tokenizer(tmp_path, template=template)), chat_template_kwargs=variables)


def test_a_slow_template_is_stopped_and_not_tried_again(tmp_path, monkeypatch):
    quadratic = "{% for a in messages %}{% for b in messages if b.role == 'none' %}{% endfor %}{% endfor %}!"
    tokenizer, renders, render = Tokenizer(write_tokenizer(tmp_path, template=quadratic)), [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: renders.append(1) or render(*given))
    monkeypatch.setattr(chat, "MAX_RENDER_SECONDS", 0.01)
    with pytest.raises(InvalidRequest, match=r"takes more than 0\.01 s"):
        encode(tokenizer, HI * 3000, 9999)
    assert len(renders) == 1


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ loop.length }}{{ loop.revindex }}{{ loop.nextitem }}{{ loop.last }}{% endfor %}",
        "{% for m in missing %}a{% else %}b{% endfor %}{% for c in 'ab' if c > 'a' %}{{ loop.length }}{% endfor %}",
        "{% for m in messages %}{{ m.get('role') }}{{ m.items() | list }}{{ m.no is defined }}{{ m.pop }}{% endfor %}",
        "{% set n = namespace(a=2) %}{{ n.a * 3 }}{{ n.b is defined }}{{ n.__class__ }}{{ 'a b'.split(sep=' ') * 2 }}",
        "{% for m in messages %}{{ loop._iterator }}{{ m.__class__ }}{{ '{0.__class__}'.format(m) }}{% endfor %}",
    ],
)
def test_the_bounded_sandbox_renders_and_hides_what_jinjas_own_does(source):
    expected = ImmutableSandboxedEnvironment().from_string(source).render(messages=HI * 3)
    assert ChatTemplate(source, {}).render(HI * 3) == expected


def test_spelled_control_tokens_are_counted_over_the_whole_request(family, monkeypatch):
    monkeypatch.setattr(conversation, "MIN_SPELLED", 0)
    text = "<|end|>" * 200
    given = {"prompt": [HI[0] | {"extra": text}], "chat_template_kwargs": {"unused": text}}
    assert encode(family("qwen"), limit=400, **given)
    with pytest.raises(InvalidRequest, match="spells control tokens more than 399 times"):
        encode(family("qwen"), limit=399, **given)


def test_control_tokens_that_overlap_or_begin_alike_are_all_found():
    backend, draw = byte_tokenizer(), random.Random(0)
    backend.add_special_tokens([AddedToken(text) for text in ("<a", "<a>", "<ab>", "<<", "a<", "b", "[.]")])
    found = controls.ControlTokens(backend)
    plain = "|".join(map(re.escape, sorted(found.ids, key=len, reverse=True)))
    for _ in range(300):
        text = "".join(draw.choices(["<", "a", "b", ">", "[.]", "[x]", "<|end|>"], k=8))
        assert found.pattern.findall(text) == re.findall(plain, text)
        assert list(found.starts(text)) == [match.start() for match in re.finditer(f"(?={plain})", text)]


@pytest.mark.parametrize("first", ["{}", '{"cut short', '{"cut short\\'])
def test_arguments_in_text_are_measured_together_before_any_is_parsed(family, monkeypatch, first):
    monkeypatch.delattr(messages, "_arguments")
    with pytest.raises(InvalidRequest, match="arguments hold more than 65536 lists and objects in all"):
        encode(family("qwen"), calling(first, *[json.dumps({"a": [[]] * 1000})] * 66))


def test_punctuation_within_an_arguments_string_is_only_text():
    arguments = {"code": '["{",' * 70_000}
    _, asked = messages.read_messages(calling(json.dumps(arguments)))
    assert asked["tool_calls"][0]["function"]["arguments"] == arguments


def test_long_numbers_are_refused_before_a_template_writes_them(family):
    with pytest.raises(InvalidRequest, match="numbers of over 2097152 digits"):
        encode(family("qwen"), calling({"a": [10**4000] * 600}))


@pytest.mark.parametrize("lead", ["", " " * 2**17], ids=["dense", "sparse at first"])
def test_a_long_text_is_refused_from_its_pieces_and_a_fitting_one_is_read_about_once(tmp_path, tokenized, lead):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, byte_tokenizer(), template="{{ messages[0].content }}"))
    tokenizer.backend.add_tokens([" " * 64])
    text = lead + "".join(random.Random(0).choices("abc ", k=2**17))
    with pytest.raises(ContextLengthExceeded, match="has about"):
        encode(tokenizer, [HI[0] | {"content": text}], 40_000)
    assert sum(tokenized) < 100_000
    tokenized.clear()
    assert encode(tokenizer, [HI[0] | {"content": text}], 2**18) == tokenizer.backend.encode(text).ids
    assert sum(tokenized) < 1.2 * len(text)


def test_a_warm_tokenizer_copies_nothing_for_a_spelled_control_token(tmp_path, monkeypatch):
    tokenizer = Tokenizer(write_tokenizer(tmp_path))
    tokenizer.warm_up()
    monkeypatch.delattr(controls, "tokenizers")
    assert encode(tokenizer, [HI[0] | {"content": "<|end|>"}])
