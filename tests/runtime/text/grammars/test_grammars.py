"""Grammars through the real text layer, loop and scheduler, over models whose logits are noise."""

import asyncio
import functools
import json
import random
import re
import threading

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel

from specserve import InvalidRequest, Reply
from specserve.runtime.api.options import Options
from specserve.runtime.text.generator import TextGenerator
from specserve.runtime.text.grammars import compiler, matcher
from specserve.runtime.text.tokenizer import Tokenizer
from support.answers import CLOCK, HI, PING, ZONE, calls_of, chunks_of, dictated, options_of, reply_of
from support.checkpoints import sentencepiece_tokenizer, write_tokenizer
from support.schemas import random_schema
from support.scripted import ScriptedRunner, Stack


class Model:
    """Its logits are noise, with a liking for tokens that close things. It says `script` first, where it may."""

    def __init__(self, tokenizer, branches=8):
        self.tokenizer, self.script, self.start = tokenizer, [], 0
        backend = tokenizer.backend
        size = backend.get_vocab_size() + 3
        self.noise = np.random.default_rng(0).standard_normal((997, size))
        closers = map(backend.token_to_id, ['"', "}", "]", ",", "<|eot|>", "<|end|>", "</think>", "[/THINK]"])
        self.noise[:, [token for token in closers if token is not None]] += 2
        self.target = ScriptedRunner(self.rule, size, 2048, max_branches=branches)
        # The draft's vocabulary is padded otherwise, and it is wrong at every third position.
        often_right = lambda context: self.rule(context)[:-2] * (1 if len(context) % 3 else -1)  # noqa: E731
        stack = Stack(self.target, ScriptedRunner(often_right, size - 2, 2048, max_branches=branches))
        for engine, seconds in ((stack.target, 6e-3), (stack.draft, 2e-4)):  # Plans must not depend on this machine.
            engine.cost.observe(1, seconds)
            engine.cost.observe = lambda rows, seconds: None
        self.fallbacks = stack.fallbacks
        self.generator = TextGenerator(tokenizer, stack.source, 2048, [backend.token_to_id("<|eot|>")], vocab_size=size)

    def rule(self, context):
        logits = self.noise[hash((len(context), *context[-3:])) % len(self.noise)].copy()
        logits[self.script[len(context) - self.start :][:1]] += 50
        return logits

    def chunks(self, prompt=HI, says="", **options):
        shaping = {name: options[name] for name in ("tools", "tool_choice") if name in options}
        self.start = len(self.tokenizer.encode_request(prompt, options_of(shaping), 2047).ids)
        self.script = self.tokenizer.backend.encode(says, add_special_tokens=False).ids if says else []
        return chunks_of(self.generator, prompt, **{"max_tokens": 150, **options})

    def reply(self, prompt=HI, says="", **options):
        """The same with and without drafts."""
        plain, *others = (Reply.from_chunks(self.chunks(prompt, says, draft_tokens=k, **options)) for k in (0, None, 3))
        assert [(each.token_ids, each.finish_reason) for each in others] == [(plain.token_ids, plain.finish_reason)] * 2
        assert not self.fallbacks
        return others[0]


@pytest.fixture(autouse=True)
def _no_mask_is_slow(monkeypatch):
    monkeypatch.setattr(matcher, "_SLOW_MASK_SECONDS", 100)
    monkeypatch.setattr(matcher, "_COSTLY_MASK_SECONDS", 100)


@pytest.fixture(scope="module")
def model(family):
    made = []
    yield functools.cache(lambda name, branches=8: made.append(Model(family(name), branches)) or made[-1])
    for each in made:
        each.generator.close()


@pytest.mark.parametrize("branches", [1, 8], ids=["chains", "trees"])
def test_answers_fit_random_schemas_and_do_not_depend_on_drafts(model, branches):
    replies = []
    for seed in range(branches, branches + 7):
        schema = random_schema(random.Random(seed))
        replies.append(model("qwen", branches).reply("Hi", json_schema=schema, temperature=seed % 2, seed=seed))
        if replies[-1].finish_reason == "stop":
            jsonschema.validate(json.loads(replies[-1].text), schema)
    assert sum(reply.finish_reason == "stop" for reply in replies) >= 5
    assert all(reply.speculation.accepted for reply in replies)


class Name(BaseModel):
    is_known: bool


class Pet(BaseModel):
    name: Name
    has_legs: bool


@pytest.mark.parametrize(
    ("options", "fits"),
    [
        ({"regex": r"[a-c]{3}/\d-é🙂"}, lambda text: re.fullmatch(r"[a-c]{3}/\d-é🙂", text)),
        ({"regex": ""}, lambda text: text == ""),
        ({"regex": r"\n\n x"}, lambda text: text == "\n\n x"),
        ({"choice": ['a"\\\n', "<|end|>", "<think>"]}, ['a"\\\n', "<|end|>", "<think>"].__contains__),
        ({"choice": ["</think><tool_call>\ufffd"]}, "</think><tool_call>\ufffd".__eq__),
        ({"grammar": 'start: "(" start ")" | /[xy]/ // }'}, lambda text: re.fullmatch(r"\(*[xy]\)*", text)),
        ({"json_schema": {"type": "object"}, "logit_bias": {92: 3}}, lambda text: isinstance(json.loads(text), dict)),
        ({"json_schema": Pet, "logit_bias": {92: 9}}, Pet.model_validate_json),
    ],
    ids=["regex", "empty", "newlines", "choice", "markers", "lark", "object", "pydantic"],
)
def test_every_kind_of_form_applies_to_the_answer_and_not_to_the_reasoning(model, options, fits):
    reply = model("qwen").reply(says="<think>Any {text</think>\n\n", **options)
    assert (reply.reasoning, reply.finish_reason) == ("Any {text", "stop")
    assert fits(reply.text)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("qwen", "<think>Hmm</think>"),
        ("r1", "Hmm</think>\n"),
        ("magistral", "[THINK]Hmm[/THINK]"),
        ("gpt-oss", "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant<|channel|>f"),
    ],
)
def test_the_form_begins_where_the_reasoning_ends_even_within_a_round(model, name, says):
    talker, mixed = model(name), []
    for length in (2, 3, 5, 8):
        chunks = talker.chunks(says=f"{says}7!7!", regex=r"\d{4}", draft_tokens=length)
        reply = Reply.from_chunks(chunks)
        assert reply.reasoning == "Hmm"
        assert re.fullmatch(r"\d{4}", reply.text)
        mixed += [chunk for chunk in chunks if chunk.text and len(chunk.token_ids) > len(chunk.text)]
    assert mixed


def test_forced_tokens_take_no_round_unless_their_log_probabilities_are_wanted(model):
    talker = model("qwen")
    talker.target.passes.clear()
    chunks = talker.chunks("Hi", regex="forced[ab]and again")
    assert len(talker.target.passes) == 1
    assert {node.source for node in chunks[-1].round.nodes} == {"grammar"}
    reply = talker.reply("Hi", regex="forced[ab]", logprobs=1)
    assert [each.token_id for each in reply.logprobs] == reply.token_ids
    assert max(each.logprob for each in reply.logprobs[:6]) < -1  # They are the model's own, before the mask.
    assert talker.reply("Hi", regex="forced[ab]", max_tokens=3).finish_reason == "length"


@pytest.mark.parametrize("name", ["qwen", "llama3", "mistral", "magistral", "gpt-oss", "smollm2"])
def test_a_required_or_named_call_fits_its_schema(model, name):
    talker, tools = model(name), [CLOCK, PING]
    only_ping = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [PING]}}
    says = {"qwen": "<tool_call>", "magistral": "[TOOL_CALLS]", "gpt-oss": "<|channel|>c"}.get(name, "")
    for seed, (choice, names) in enumerate([("required", None), (CLOCK, {"clock"}), (only_ping, {"clock.ping"})]):
        options = {"tools": tools, "tool_choice": choice, "temperature": 1, "seed": seed, "max_tokens": 400}
        reply = Reply.from_chunks(talker.chunks(says=says, **options))
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        assert names is None or {call.name for call in reply.tool_calls} == names
        for call in reply.tool_calls:
            jsonschema.validate(json.loads(call.arguments), ZONE if call.name == "clock" else {"const": {}})


@pytest.mark.parametrize("name", ["qwen", "llama3", "mistral", "magistral", "gpt-oss", "smollm2"])
def test_a_strict_tool_or_a_form_leaves_the_choice_between_a_call_and_text(model, name):
    talker = model(name)
    calls, lead = talker.tokenizer.chat.calls, "<|channel|>final<|message|>" * (name == "gpt-oss")
    strict = [{"type": "function", "function": CLOCK["function"] | {"strict": True}}]
    right, wrong = (calls.write([{"name": "clock", "arguments": {"zone": zone}}]) for zone in ("UTC", 7))
    named = {"type": "object", "properties": {"name": {"type": "string"}}}

    def reply(says, **options):
        return Reply.from_chunks(talker.chunks(says=f"{says}<|eot|>", tools=strict, **options))

    for options in ({}, {"json_schema": named}):
        assert calls_of(reply(right, **options)) == [("clock", '{"zone": "UTC"}')]
    jsonschema.validate(json.loads(reply(wrong).tool_calls[0].arguments), ZONE)
    assert reply(f"{lead}Just text.").text == "Just text."
    assert reply(f'{lead}{{"name": "<tool_call"}}', json_schema=named).text == '{"name": "<tool_call"}'


def test_beside_a_strict_tool_llamas_json_stays_text_unless_it_is_a_call(model):
    def reply(says):
        strict = [CLOCK["function"] | {"strict": True}, {"name": "a/b.c-d"}]
        return Reply.from_chunks(model("llama3").chunks(says=f"{says}<|eot|>", tools=strict))

    for text in ('{"name": "Ann", "age": 31}', '{"type": "cat"}', '{"name": "a/bXc-d"}'):
        assert reply(text).text == text
    rest = '"name": "clock", "parameters": {"zone": 5}}'
    jsonschema.validate(json.loads(reply('{"type": "function", ' + rest).tool_calls[0].arguments), ZONE)
    assert not reply('{"id": "1", ' + rest).tool_calls


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("llama3", '{"name": "clock", "parameters": {"zone": 7}}'),
        ("smollm2", '<tool_call>[{"name": "clock", "arguments": {"zone": 7}}]</tool_call>'),
    ],
)
def test_a_strict_call_that_a_loose_form_lets_through_fails(model, name, says):
    forms = [{"regex": ".*"}, *[{"json_schema": {"type": "object"}}] * (name == "llama3")]
    for form in forms:
        with pytest.raises(InvalidRequest, match=r"call of clock does not fit .* 7 at '\$.zone' breaks type") as caught:
            model(name).chunks(says=f"{says}<|eot|>", tools=[CLOCK["function"] | {"strict": True}], **form)
        assert caught.value.param == "tools"


def test_beside_a_strict_tool_a_quoted_call_is_free_text(model):
    def reply(says):
        return Reply.from_chunks(talker.chunks(says=f"{says}<|eot|>", tools=[CLOCK["function"] | {"strict": True}]))

    talker, call = model("smollm2"), '<tool_call>[{"name": "clock", "arguments": {"zone": "UTC"}}]</tool_call>'
    quoted = reply(text := f"It says {call} Do not run it.")
    assert (quoted.text, quoted.tool_calls) == (text, [])
    assert calls_of(reply(f"\n{call}")) == [("clock", '{"zone": "UTC"}')]


@pytest.mark.parametrize(
    ("options", "says", "fits"),
    [
        ({"json_schema": {"type": "string"}}, '"a;b"', False),
        ({"regex": "a;b"}, "a;b", False),
        ({"regex": "a(;b)?"}, "a;b", True),
        ({"choice": ["a;b"]}, "a;b", False),
        ({"grammar": 'start: "a" ";" "b"'}, "a;b", False),
        ({"grammar": 'start: "a" (";" "b")?'}, "a;b", True),
    ],
)
@pytest.mark.parametrize("param", ["stop", "stop_token_ids", "end_id"])
def test_an_answer_that_is_cut_short_does_not_pass_for_one_that_fits(model, options, says, fits, param):
    talker = model("qwen")
    token = talker.tokenizer.backend.token_to_id(";")
    options = options | {param: {"stop": ";", "stop_token_ids": [token], "end_id": token}[param]}
    if fits:
        assert talker.reply(says=says, **options).text == "a"
        return
    with pytest.raises(InvalidRequest, match=f"does not fit .*{param} may have cut it short") as caught:
        talker.chunks(says=says, **options)
    assert caught.value.param == param


def test_a_required_call_that_a_stop_string_prevents_is_an_error(model):
    with pytest.raises(InvalidRequest, match="has no call, although tool_choice requires one"):
        model("qwen").chunks(says="<think>Hmm</think>", tools=[PING], tool_choice="required", stop="</think>")


POSITIVE = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
TWO_KEYS = {"type": "object", "additionalProperties": {"const": 1}, "minProperties": 2, "maxProperties": 2}


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        (POSITIVE, "0"),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, "-1"),
        ({"$ref": "#/parts/size", "parts": {"size": POSITIVE}}, "0"),
        ({"type": "string", "format": "date"}, '"2023-02-29"'),
        ({"type": "string", "format": "date"}, '"1900-02-29"'),
        ({"type": "string", "format": "date", "pattern": "-01$"}, '"0000-01-01"'),
    ],
)
def test_a_model_is_kept_from_values_that_llguidance_alone_would_allow(model, schema, says):
    reply = model("qwen").reply("Hi", says=f"{says}<|eot|>", json_schema=schema)
    jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker(["date"]))


@pytest.mark.parametrize(
    ("schema", "says", "rule"),
    [
        (TWO_KEYS, '{"a": 1, "a": 1}', "minProperties 2"),
        ({"type": "integer", "minimum": 2**53 + 1}, str(2**53), "minimum 9007199254740993"),
        ({"type": "number", "minimum": 0, "exclusiveMaximum": 1}, "0." + "9" * 20, "exclusiveMaximum 1"),
        (
            {"oneOf": [{"type": "integer"}, POSITIVE | {"maximum": 5}], "x-guidance": {"coerce_one_of": True}},
            "3",
            "oneOf",
        ),
    ],
)
def test_what_no_grammar_can_enforce_fails_by_name_in_an_answer_and_in_a_call(model, schema, says, rule):
    talker = model("qwen")
    with pytest.raises(InvalidRequest, match=f"does not fit json_schema: .* breaks {rule}"):
        talker.chunks("Hi", says=f"{says}<|eot|>", json_schema=schema)
    parameters = {"properties": {"x": schema}, "x-guidance": schema.get("x-guidance", {})}
    call = talker.tokenizer.chat.calls.write([{"name": "f", "arguments": f'{{"x": {says}}}'}])
    for strict, choice in ((True, "auto"), (False, "required")):
        tools = [{"name": "f", "parameters": parameters, "strict": strict}]
        with pytest.raises(InvalidRequest, match=f"call of f does not fit .* at '\\$.x' breaks {rule}"):
            talker.chunks(says=f"{call}<|eot|>", tools=tools, tool_choice=choice)


def test_parallel_calls_can_be_required(model):
    talker = model("qwen")
    says = talker.tokenizer.chat.calls.write([{"name": "clock.ping", "arguments": {}}] * 2) + "<|eot|>"
    counts = [
        len(talker.reply(says=says, tools=[PING], tool_choice="required", parallel_tool_calls=each).tool_calls)
        for each in (True, False)
    ]
    assert counts == [2, 1]


def test_sentencepiece_adds_no_space_to_forced_text_and_drops_none(tmp_path):
    talker = Model(Tokenizer(write_tokenizer(tmp_path, sentencepiece_tokenizer(["Hello", "world"]))))
    assert [talker.reply(choice=[text]).text for text in ("Hello world", " Hello")] == ["Hello world", " Hello"]
    talker.generator.close()


def test_a_schema_may_free_its_layout_or_skip_what_cannot_be_enforced(model):
    def text(says, **settings):
        schema = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True, **settings}}
        return model("qwen").reply("Hi", says=f"{says}<|eot|>", json_schema=schema, max_tokens=12).text

    assert text("[1,\n2 ]", whitespace_flexible=True) == "[1,\n2 ]"
    assert text("[1,\n2 ]", whitespace_flexible=False).startswith("[1, 2")
    with pytest.raises(InvalidRequest, match="breaks uniqueItems"):
        text("[1, 1]")


def references(count):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {"type": "null"}}}


@pytest.mark.parametrize(
    ("options", "param", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema", "uniqueItems"),
        ({"json_schema": {"type": "text"}}, "json_schema", "Invalid type: text"),
        ({"json_schema": {"$ref": "#/missing"}}, "json_schema", "missing"),
        ({"json_schema": {"type": "string", "minLength": 3, "maxLength": 2}}, "json_schema", "Unsatisfiable"),
        ({"json_schema": {"maximum": float("inf")}}, "json_schema", "'Infinity' is not a finite number"),
        ({"json_schema": '{"maximum": 1e999}'}, "json_schema", "'1e999' is not a finite number"),
        ({"json_schema": "{type"}, "json_schema", "must be a JSON object"),
        ({"json_schema": {"const": "x" * 2**17}}, "json_schema", "send at most 131072"),
        ({"json_schema": references(3000)}, "json_schema", "too costly: its rules or references are nested"),
        ({"json_schema": {"items": {"enum": [1, 2**53 + 1]}}}, "json_schema", "9007199254740993, which is beyond"),
        ({"json_schema": {"const": {"id": [-(2**53) - 1]}}}, "json_schema", "-9007199254740993, which is beyond"),
        (
            {"json_schema": {"patternProperties": {}, "unevaluatedProperties": False, "x-guidance": {"lenient": True}}},
            "json_schema",
            "neither enforced nor checked",
        ),
        ({"regex": "(a"}, "regex", "unclosed group"),
        ({"regex": "a(?=b)"}, "regex", "look-around"),
        ({"grammar": "start: b\n\nb: c"}, "grammar", 'at 3.*unknown name: "c"'),
        ({"grammar": 'start: a "x"\na[stop="b"]: /.*/'}, "grammar", "cannot be rolled back"),
        ({"grammar": 'start: %lark { start[stop="b"]: /.*/\n}'}, "grammar", "cannot be rolled back"),
        ({"grammar": "start: a\na[temperature=0.5]: /.*/"}, "grammar", "uses temperature="),
        ({"regex": "a\\\\\\"}, "regex", "lone backslash"),
        ({"json_schema": {"x-guidance": {"item_separator": ",+"}}}, "json_schema", "may only set whitespace_flexible"),
        ({"regex": "a", "choice": ["a"]}, "choice", "only one format"),
        ({"regex": "a", "min_tokens": 1}, "min_tokens", "decides where"),
        ({"regex": "a", "end_id": -1}, "regex", "needs an end token"),
        (
            {"tools": [CLOCK, {"name": "odd", "parameters": {"not": {}}}], "tool_choice": "required"},
            "tools",
            'tools has odd, whose schema cannot be used: .*"not"',
        ),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause_and_the_next_one_works(model, options, param, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        reply_of(model("qwen").generator, **options)
    assert caught.value.param == param
    assert reply_of(model("qwen").generator, "Hi", regex=param).text == param


def test_compiling_is_bounded_cached_and_off_the_event_loop(family, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_TRIAL_SECONDS", 0.1)
    threads, compile_one = [], compiler.Compiler.compile
    monkeypatch.setattr(
        compiler.Compiler, "compile", lambda *given: threads.append(threading.current_thread()) or compile_one(*given)
    )
    generator = dictated(family("llama3"))
    # Showing that no two of these patterns overlap takes llguidance many seconds, and little memory.
    slow = {"patternProperties": {f"^(a|b)*a(a|b){{12}}x{number}$": {} for number in range(300)}}
    for _ in range(2):
        with pytest.raises(InvalidRequest, match=r"too costly: compiling it takes more than 0\.1 s"):
            reply_of(generator, json_schema=slow)
        reply_of(generator, regex="a*")
    generator.close()
    assert len(threads) == 2
    assert threading.current_thread() not in threads


def test_callers_with_different_salts_share_no_compiled_grammar(model, monkeypatch):
    compiled, compile_one = [], compiler.Compiler.compile
    monkeypatch.setattr(compiler.Compiler, "compile", lambda *given: compiled.append(1) or compile_one(*given))
    for salt in ("a", "b", "a"):
        model("qwen").chunks("Hi", regex="salted", cache_salt=salt)
    assert len(compiled) == 2


def test_a_grammar_that_never_ends_or_has_a_slow_mask_does_not_hang_the_server(model, monkeypatch):
    talker, trap = model("qwen"), 'start: "ok" | "b" A "a"\nA: /a+/'  # The lexer never gives the last "a" back.
    assert talker.reply("Hi", says="ok", grammar=trap).text == "ok"
    assert talker.reply(says="b", grammar=trap, max_tokens=40).text == "b" + "a" * 39
    monkeypatch.setattr(matcher, "_SLOW_MASK_SECONDS", -1)
    assert talker.reply("Hi", regex="[ab]{12}").speculation.drafted == 0
    monkeypatch.setattr(matcher, "_MAX_ROUND_SECONDS", -1)
    with pytest.raises(InvalidRequest, match="regex could not be followed to its end: the masks of one round took"):
        talker.reply("Hi", regex="a+")


def test_the_lexers_limit_does_not_add_up_over_tokens_drafts_or_requests(family, monkeypatch):
    monkeypatch.setitem(compiler._LIMITS, "max_lexer_states", 150)
    renewals, renewed = [], compiler.CompiledGrammar.renewed_matcher
    monkeypatch.setattr(compiler.CompiledGrammar, "renewed_matcher", lambda self: renewals.append(1) or renewed(self))
    talker, pattern = Model(family("llama3")), "[a-h]*a[a-h]{9}!"  # It has a state for each pattern of ten letters.
    for seed in range(3):
        reply = talker.reply("Hi", regex=pattern, temperature=9, seed=seed, max_tokens=60, logit_bias={0: -99})
        assert re.fullmatch("[a-h]{60}" if reply.finish_reason == "length" else pattern, reply.text)
    talker.generator.close()
    assert renewals


def test_a_grammar_that_no_token_can_begin_is_an_error_and_not_an_empty_answer(model, monkeypatch):
    monkeypatch.setattr(compiler.GrammarTokens, "mask", lambda self, _: np.zeros(len(self.tokens), np.bool_))
    with pytest.raises(InvalidRequest, match="regex could not be followed to its end: no token can follow"):
        model("qwen").chunks("Hi", regex="a")


def test_requests_with_different_grammars_share_passes(model):
    talker = model("qwen")
    patterns = [rf"[{letters}]{{12}}" for letters in ("ab", "cd", "ef", "ab")]
    alone = [Reply.from_chunks(talker.chunks("Hi", regex=pattern)).text for pattern in patterns]

    async def text(pattern):
        return "".join([chunk.text async for chunk in talker.generator.generate("Hi", Options(regex=pattern))])

    async def together():
        return await asyncio.gather(*map(text, patterns))

    assert asyncio.run(together()) == alone
