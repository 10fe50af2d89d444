"""Errors keep their type and their fields on the wire."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve import ContextLengthExceeded, InvalidRequest, Overloaded, ServerError, UnsupportedOption
from specserve.runtime.api.wire_errors import read_error, write_error

KINDS = [InvalidRequest, ContextLengthExceeded, UnsupportedOption]
FORGED = ' {"reason": "context_length_exceeded", "param": "forged"}'
texts = st.lists(st.text(max_size=5) | st.sampled_from([FORGED, ": ", "limits.max_seq_len.", '\\"'])).map("".join)


def fields(error):
    return type(error), str(error), error.param, error.code


@pytest.mark.parametrize("kind", KINDS)
@given(message=texts, param=st.none() | texts)
def test_a_refusal_arrives_whole_whatever_text_it_quotes(kind, message, param):
    sent = kind(message, param=param)
    assert fields(read_error(write_error(sent))) == (kind, message, param, "INVALID_REQUEST")
    assert fields(pickle.loads(pickle.dumps(sent))) == fields(sent)


@pytest.mark.parametrize("kind", [Overloaded, ServerError])
def test_other_errors_keep_their_released_form(kind):
    assert write_error(kind("Why.")) == f"{kind.code}: Why."
    assert type(read_error(f"{kind.code}: Why.")) is kind


def test_a_reason_from_a_later_release_is_still_a_refusal_and_tritons_own_words_are_not_ours():
    later = read_error('INVALID_REQUEST: No. {"reason": "bad_grammar", "param": "regex"}')
    assert fields(later) == (InvalidRequest, "No.", "regex", "INVALID_REQUEST")
    assert read_error("Request for unknown model: 'a' is not found") is None


@pytest.mark.parametrize(
    ("message", "kind", "param"),
    [
        (
            "messages has 9 tokens. Shorten it, or build with a larger limits.max_seq_len.",
            ContextLengthExceeded,
            "messages",
        ),
        (
            "With input_ids it has 9. Shorten it, or build with a larger limits.max_seq_len.",
            ContextLengthExceeded,
            "input_ids",
        ),
        (
            "reuse_prefix is false, but TensorRT-LLM cannot turn reuse off for one request.",
            UnsupportedOption,
            "reuse_prefix",
        ),
        ("top_k is 2000, but this server takes at most 1024, or 0 for all.", UnsupportedOption, "top_k"),
        ("draft_tokens is 9, but this server drafts at most 8. Ask for fewer.", UnsupportedOption, "draft_tokens"),
        ("draft_tokens is set, but this server has no draft model or lookup.", UnsupportedOption, "draft_tokens"),
        ("messages needs a chat template, and this model has none.", UnsupportedOption, "messages"),
        ("'min_p' is not an input of this model. Check its spelling.", UnsupportedOption, "min_p"),
        ("stop has 99 strings; send at most 16.", InvalidRequest, "stop"),
        ("top_p is 2.0, but must be a number from 0 to 1.", InvalidRequest, "top_p"),
        ("Send exactly one of text_input (raw text) and messages (a JSON list).", InvalidRequest, None),
    ],
)
def test_a_refusal_of_the_first_release_gets_its_type_too(message, kind, param):
    assert fields(read_error(f"INVALID_REQUEST: {message}")) == (kind, message, param, "INVALID_REQUEST")
