"""Conversations and tools as each family's template is given them, in every form that clients send."""

import json

import pytest

from specserve import InvalidRequest, UnsupportedOption
from specserve.runtime.api.manifest import ChatSettings
from specserve.runtime.text.tokenizer import Tokenizer
from support.answers import CLOCK, HI, PING, options_of
from support.checkpoints import TEMPLATE, write_tokenizer
from support.templates import FAMILIES

WITH_TOOLS = [name for name in FAMILIES if name != "r1"]


def encoded(tokenizer, messages=HI, **options):
    return tokenizer.encode_request(messages, options_of(options), 9999)


def prompt(tokenizer, messages=HI, **options):
    return tokenizer.backend.decode(encoded(tokenizer, messages, **options).ids, skip_special_tokens=False)


def turn(role, content=None, **more):
    return {"role": role, "content": content, **more}


def call(identity, arguments, **more):
    return {"id": identity, "type": "function", "function": {"name": "clock", "arguments": arguments}, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def round_trip(arguments='{"zone": "UTC"}', result="12", **assistant):
    asked = turn("assistant", **{"tool_calls": [call("c1", arguments)], **assistant})
    return [*HI, asked, turn("tool", result, tool_call_id="c1")]


def test_formats_are_found_from_the_template_or_named(family, tmp_path):
    def names(tokenizer):
        return tuple(each and each.name for each in (tokenizer.chat.calls, tokenizer.chat.reasoning))

    assert {name: names(family(name)) for name in FAMILIES} == {
        "qwen": ("hermes", "think"),
        "llama3": ("llama3", None),
        "mistral": ("mistral", None),
        "magistral": ("mistral", "mistral"),
        "gpt-oss": ("gpt-oss", "gpt-oss"),
        "smollm2": ("smollm2", None),
        "r1": (None, "think"),
    }
    folder = write_tokenizer(tmp_path, template=TEMPLATE + '{# <tool_call>{"name" or <function=name> </think> #}')
    assert names(Tokenizer(folder)) == (None, "think")
    with pytest.raises(UnsupportedOption, match=r"chat\.tool_format"):
        encoded(Tokenizer(folder), tools=[CLOCK])
    named = Tokenizer(folder, ChatSettings({}, "hermes", "none"))
    assert names(named) == ("hermes", None)
    assert json.dumps([CLOCK]) in prompt(named, tools=[CLOCK])


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize(
    "history",
    [
        round_trip({"zone": "UTC"}),
        round_trip('{"zone":"UTC"}', content="", refusal=None, audio=None, function_call=None, annotations=[]),
        round_trip(result=parts("12"), content=[], parsed=None),
        round_trip(tool_calls=[call("c1", '{"zone": "UTC"}', index=0)]),
    ],
)
def test_every_form_of_a_round_trip_gives_the_same_prompt(family, name, history):
    text = prompt(family(name), history, tools=[CLOCK])
    assert text == prompt(family(name), round_trip(), tools=[CLOCK])
    assert '{"zone": "UTC"}' in text


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize(
    "history",
    [
        [
            *HI,
            turn("assistant", tool_calls=[call("call_1", '{"zone": "SEEN1"}'), call("call_2", '{"zone": "SEEN2"}')]),
            turn("tool", "SEEN3", tool_call_id="call_2"),
            turn("tool", "SEEN4", tool_call_id="call_1"),
            turn("user", "SEEN5"),
        ],
        [
            turn("developer", parts("SEEN1")),
            turn("assistant", [{"type": "refusal", "refusal": "SEEN2"}], tool_calls=[]),
            *[turn("user", "SEEN3", name="ann"), turn("system", "SEEN4"), turn("user", parts("SEEN5"))],
        ],
        [
            *HI,
            turn("assistant", function_call={"name": "clock", "arguments": '{"zone": "SEEN1'}),
            turn("function", "SEEN2", name="clock"),
            turn("assistant", refusal="SEEN3"),
            turn("user", "SEEN4"),
            turn("assistant", tool_calls=[{"id": "c", "type": "custom", "custom": {"name": "run", "input": "SEEN5"}}]),
            {"role": "tool", "tool_call_id": "c"},
        ],
    ],
    ids=["parallel calls", "odd turns", "older and rarer forms"],
)
def test_no_form_that_openai_takes_is_refused_or_loses_its_text(family, name, history):
    text = prompt(family(name), history, tools=[CLOCK, PING])
    assert [number for number in range(1, 6) if f"SEEN{number}" not in text] == []


def test_only_a_model_that_we_instruct_is_shown_the_schema_and_only_after_a_result(family):
    options, asked = {"tools": [CLOCK], "json_schema": {"title": "SEEN"}}, [("smollm2", HI), ("qwen", round_trip())]
    assert not any("SEEN" in prompt(family(name), messages, **options) for name, messages in asked)
    assert "</tool_response>\nNow give" in prompt(family("smollm2"), round_trip(), **options)


def test_a_template_gets_arguments_and_content_in_the_form_that_it_reads(tmp_path):
    def rendered(template, messages):
        return prompt(Tokenizer(write_tokenizer(tmp_path, template=template)), messages)

    calls = "{% for m in messages %}{% for c in m.tool_calls or [] %}BODY{% endfor %}{% endfor %}"
    assert rendered(calls.replace("BODY", "{{ '=' + c.function.arguments }}"), round_trip()) == '={"zone": "UTC"}'
    by_item = calls.replace(
        "BODY", "{% for key, value in c.function.arguments | items %}{{ key }}={{ value }}{% endfor %}"
    )
    assert [rendered(by_item, round_trip(each)) for each in ('{"a": 1}', "{a")] == ["a=1", "arguments={a"]
    only_parts = "User: {% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    assert [rendered(only_parts, [turn("user", each)]) for each in (parts("a", "b"), "ab")] == ["User: ab"] * 2


@pytest.mark.parametrize("name", FAMILIES)
def test_no_text_of_a_users_becomes_a_control_token(family, name):
    tokenizer = family(name)

    def controls(text):
        tool = {"type": "function", "function": {"name": "clock", "description": text, "parameters": {text: text}}}
        history = [turn("system", text), turn("user", text), *round_trip(json.dumps({text: text}), text)[1:]]
        options = {
            "tools": [tool] if tokenizer.chat.calls else None,
            "chat_template_kwargs": {"reasoning_effort": text},
        }
        ids = encoded(tokenizer, history, **options).ids
        assert tokenizer.backend.decode(ids, skip_special_tokens=False).count(text) >= 3
        return [token for token in ids if token >= 256]

    every = "".join(token.content for token in tokenizer.backend.get_added_tokens_decoder().values())
    assert controls(every) == controls("plain")


def test_nor_does_one_that_is_split_between_two_parts(tmp_path):
    template = "{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}"
    tokenizer, split = Tokenizer(write_tokenizer(tmp_path, template=template)), [turn("user", parts("<|e ", "nd|>"))]
    assert (prompt(tokenizer, split), len(encoded(tokenizer, split).ids)) == ("<|end|>", 7)


def test_a_variable_comes_from_the_request_or_its_effort_or_the_recipe(tmp_path):
    folder = write_tokenizer(tmp_path, template=FAMILIES["qwen"][0])
    usual, quiet = Tokenizer(folder), Tokenizer(folder, ChatSettings({"enable_thinking": False}))
    on, off = {"chat_template_kwargs": {"enable_thinking": True}}, {"chat_template_kwargs": {"enable_thinking": False}}
    for tokenizer, options, stage in [
        *[(usual, {}, "start"), (usual, off, "answer"), (usual, {"reasoning_effort": "none"}, "answer")],
        *[(quiet, {}, "answer"), (quiet, on, "start"), (quiet, {"reasoning_effort": "low"}, "start")],
        (usual, {"reasoning_effort": "high", **off}, "answer"),
    ]:
        assert encoded(tokenizer, **options).stage == stage
        assert prompt(tokenizer, **options).endswith("</think>\n\n") == (stage == "answer")


def test_the_effort_is_fitted_to_the_model(family):
    assert [prompt(family("gpt-oss"), reasoning_effort=each)[:11] for each in ("high", "minimal")] == [
        "Effort: hig",
        "Effort: low",
    ]
    assert prompt(family("r1"), reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
    assert prompt(family("llama3"), reasoning_effort="none") == prompt(family("llama3"))
    for name in ("llama3", "r1"):
        with pytest.raises(UnsupportedOption, match="reasoning_effort is 'high'"):
            encoded(family(name), reasoning_effort="high")


@pytest.mark.parametrize(
    ("content", "expected"), [("{{ m.content }}", "Hi|So, "), ("{{ m.content | trim }}", "Hi|So,")]
)
def test_the_last_message_can_be_continued(tmp_path, content, expected):
    template = f"{{% for m in messages %}}{content}|{{% endfor %}}{{{{ '>' if add_generation_prompt }}}}"
    tokenizer, messages = Tokenizer(write_tokenizer(tmp_path, template=template)), [*HI, turn("assistant", "So, ")]
    assert prompt(tokenizer, messages, continue_final_message=True) == expected
    assert prompt(tokenizer, messages, add_generation_prompt=False) == f"{expected}|"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": ["clock"]}, r"tools\[0\] is 'clock', but must be an object"),
        ({"tools": {"name": "clock"}}, "must be a JSON list"),
        ({"tools": [{"type": "web_search"}]}, "must be a function"),
        ({"tools": [{"name": 'a"b'}]}, "a name has 1 to 128"),
        ({"tools": [{"name": "a", "parameters": []}]}, "must be a JSON Schema object"),
        ({"tools": [{"name": "a", "strict": "false"}]}, "must be true or false"),
        ({"tools": [CLOCK | {"strict": True}]}, "has strict beside its function"),
        ({"tools": [PING | {"parameters": {"type": "object"}}]}, "has parameters beside its function"),
        ({"tools": [{"name": "a", "input_schema": {}}]}, "has input_schema. Send it as"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "is audio, which is not supported"),
        ({"tools": [CLOCK, CLOCK]}, "'clock' twice"),
        ({"tools": '[{"name": "a", "description": "\\ud800"}]'}, "lone surrogate"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [CLOCK], "tool_choice": "clock"}, "one of auto, none, required"),
        ({"tools": [CLOCK], "tool_choice": PING}, "'clock.ping', which is not among"),
        ({"tools": [CLOCK], "tool_choice": {"type": "allowed_tools", "allowed_tools": 1}}, "a mode of auto"),
        ({"chat_template_kwargs": {"messages": []}}, "sets messages"),
        ({"messages": "Hi", "tools": [CLOCK]}, "needs the chat template"),
        ({"messages": [turn("assistant", tool_calls=[{"id": 1}])]}, r"messages\[0\].tool_calls holds"),
    ],
)
def test_bad_tools_and_variables_are_refused_by_name(family, options, message):
    with pytest.raises(InvalidRequest, match=message):
        encoded(family("qwen"), **options)
