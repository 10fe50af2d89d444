"""What a schema's grammar allows, and what the final check passes, beside the jsonschema package and the calendar."""

import datetime
import itertools
import json
import random
import re

import jsonschema
import pytest
from llguidance import LLMatcher

from specserve.runtime.text.grammars import validation
from specserve.runtime.text.grammars.schemas import narrowed
from specserve.runtime.text.grammars.validation import schema_fault
from support.schemas import random_schema

BOUNDS = [sign * size for sign in (1, -1) for size in (0, 1e-7, 0.05, 0.5, 1, 1.25, 9, 9.99, 10)]
PATTERNS = ["^a|b$", "a.b", "^[a.]+$", r"^\d{2}$", "(^a)|1", r"^\w\.?$", '["\\\\]', "^é{2}$", "^$"]
STRINGS = ["", "a", "ab", "ba", "ca", "a.", "a.b", "a\nb", "12", "éé", "🙂", '"', "\\", "\x7f\x1f", "2024-02-29"]


def grammar_of(schema):
    """A test of whether the grammar allows a value, or None if there is no grammar."""
    matcher = LLMatcher(validation._BYTES, LLMatcher.grammar_from_json_schema(narrowed(schema, "")), log_level=0)

    def allows(text):
        tokens = [*text.encode(), validation._BYTES.eos_token]
        return matcher.validate_tokens(tokens) == len(tokens)

    return None if matcher.is_error() else allows


def test_a_range_allows_no_number_outside_it():
    texts = [f"{bound:.7f}".rstrip("0") + more for bound in BOUNDS for more in ("0", "01")]
    texts += [*map(str, range(-10, 11)), "-0"]
    keys = itertools.product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
    for names, bounds in itertools.product(keys, itertools.combinations(sorted(set(BOUNDS)), 2)):
        schema = {"type": "number", **dict(zip(names, bounds, strict=True))}
        allowed = list(filter(grammar_of(schema), texts))
        assert all(map(jsonschema.Draft202012Validator(schema).is_valid, map(json.loads, allowed))), schema
    assert all(map(grammar_of({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}), ["0.000001", "0.25", "0.5"]))


def test_a_date_is_allowed_if_the_calendar_has_it():
    date, moment = (grammar_of({"type": "string", "format": name}) for name in ("date", "date-time"))
    days = [(year, 2, 29) for year in range(2500)] + list(itertools.product((0, 1, 2023), range(14), range(33)))
    for day in days:
        try:
            exists = bool(datetime.date(*day))
        except ValueError:
            exists = False
        text = "{:04}-{:02}-{:02}".format(*day)
        assert (date(f'"{text}"'), moment(f'"{text}T23:59:59.5+01:00"')) == (exists, exists), text


@pytest.mark.parametrize(
    ("keywords", "right", "wrong"),
    [
        ({"format": "time"}, "00:00:05Z", "12:30:60Z"),
        ({"format": "date-time"}, "2024-02-29T12:00:00Z", "2024-02-29T12:00:60Z"),
        ({"format": "hostname"}, "a." * 126 + "a", "a." * 127 + "a"),
        ({"format": "duration"}, "P1DT2H", "PT"),
        ({"format": "email"}, "a.b@c.example", "a..b@c.example"),
        ({"format": "ipv4"}, "10.0.0.255", "10.0.0.01"),
        ({"format": "ipv6"}, "fe80::1", "1::2::3"),
        ({"format": "uuid"}, "01234567-89ab-cdef-0123-456789abcdef", "01234567"),
        ({"pattern": "^a.[.]$"}, "ab.", "a\r."),
        ({"pattern": r"^\p{L}{1,255}$"}, "é", "1"),
    ],
)
def test_the_grammar_and_the_check_agree_on_a_string(keywords, right, wrong):
    schema, texts = {"type": "string", **keywords}, list(map(json.dumps, [right, wrong]))
    assert [grammar_of(schema)(text.replace("\\u00e9", "é")) for text in texts] == [True, False]
    assert [schema_fault(schema, text) is None for text in texts] == [True, False]


def any_schema(draw, depth=0):
    def inner():
        return any_schema(draw, depth + 1) if depth < 2 else draw.choice([True, False, {"type": "string"}])

    choices = [
        lambda: {draw.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): draw.choice(BOUNDS)},
        lambda: {"multipleOf": draw.choice([0.25, 3])},
        lambda: {"pattern": draw.choice(PATTERNS)},
        lambda: {"format": "date"},
        lambda: {draw.choice(["minLength", "maxLength", "minProperties", "maxItems"]): draw.randint(0, 2)},
        lambda: {draw.choice(["anyOf", "oneOf", "allOf", "prefixItems"]): [inner(), inner()]},
        lambda: {draw.choice(["items", "not", "additionalProperties", "propertyNames"]): inner()},
        lambda: {"properties": {"a": inner(), "$schema": inner()}, "additionalProperties": inner()},
        lambda: {"patternProperties": {draw.choice(PATTERNS): inner()}, "additionalProperties": inner()},
        lambda: random_schema(draw, 2),
    ]
    return draw.choice(choices)() | draw.choice(choices)()


def any_value(draw, depth=0):
    kind = draw.randrange(2 if depth > 1 else 4)
    if kind < 2:
        return draw.choice([STRINGS, [*BOUNDS, None, True]][kind])
    items = [any_value(draw, depth + 1) for _ in range(draw.randint(0, 2))]
    return items if kind == 2 else {draw.choice([*STRINGS[:5], "$schema"]): item for item in items}


def test_the_check_agrees_with_the_jsonschema_package():
    draw, verdicts = random.Random(0), []
    for _ in range(400):
        schema = any_schema(draw)
        theirs = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker(["date"]))
        for value in (any_value(draw) for _ in range(8)):
            fault = schema_fault(schema, json.dumps(value))
            assert (fault is None) == theirs.is_valid(value), (schema, value, fault)
            assert not fault or " breaks " in fault
            verdicts.append(fault is None)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


def test_what_a_grammar_allows_passes_the_check_only_if_it_fits_and_nearly_always_does():
    draw, faults, end = random.Random(1), [], validation._BYTES.eos_token
    for _ in range(300):
        schema = any_schema(draw) | {"type": draw.choice(["string", "number", "array", "object"])}
        matcher = LLMatcher(validation._BYTES, LLMatcher.grammar_from_json_schema(narrowed(schema, "")), log_level=0)
        data = bytearray()
        while len(data) < 80 and not (matcher.is_stopped() or matcher.is_error()):
            legal = [token for token, bias in enumerate(matcher.compute_logit_bias()[: end + 1]) if bias]
            closers = [token for token in legal if token == end or token in b'"]}']
            if not legal or (token := draw.choice(closers if closers and draw.random() < 0.3 else legal)) == end:
                break
            matcher.consume_token(token)
            data.append(token)
        if not matcher.is_error() and matcher.is_accepting():
            faults.append(schema_fault(schema, data.decode()))
            theirs = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker(["date"]))
            assert (faults[-1] is None) == theirs.is_valid(json.loads(data)), (schema, data, faults[-1])
    assert len(faults) > 100
    assert faults.count(None) >= 0.98 * len(faults)


DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"multipleOf": 0.1}, "0.3", "0.35"),
        ({"minimum": 0, "exclusiveMinimum": True}, "0.5", "0"),
        ({"$schema": DRAFT_4, "minimum": 0, "exclusiveMinimum": -1}, "0", "-1"),
        ({"items": [{"type": "null"}], "additionalItems": False}, "[null]", "[null, 1]"),
        ({"$schema": DRAFT_7, "items": {"$ref": "#"}, "multipleOf": 0.1}, "[[0.3]]", "[[0.35]]"),
        ({"properties": {"a": {"type": "null"}}}, '{"a": null}', '{"a": null, "\\u0061": 1}'),
        ({"pattern": "^(a+)+$"}, '"aa"', json.dumps("a" * 99 + "b")),
    ],
)
def test_the_check_reads_a_schema_as_the_grammar_does(schema, right, wrong):
    assert schema_fault(schema, right) is None
    assert " breaks " in schema_fault(schema, wrong)


def test_the_checks_work_is_bounded(monkeypatch):
    branches = [{"properties": {"next": {"$ref": "#"}, "kind": {"const": kind}}} for kind in range(4)]
    text = '{"kind": 3, "next": ' * 30 + "1" + "}" * 30
    assert schema_fault({"anyOf": branches}, text) is None
    assert re.search("could not be checked .*missing", schema_fault({"not": {"$ref": "missing"}}, "1"))
    monkeypatch.setattr(validation, "MAX_SECONDS", -1)
    assert "could not be checked (that takes more than" in schema_fault({"anyOf": branches}, text)
