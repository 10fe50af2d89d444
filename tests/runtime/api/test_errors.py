"""Errors keep their type and their fields on the wire."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve import ContextLengthExceeded, InvalidRequest, Overloaded, ServerError, UnsupportedOption
from specserve.runtime.api.errors import read_error, write_error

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


def test_a_refusal_without_fields_keeps_its_message():
    assert fields(read_error("INVALID_REQUEST: No.")) == (InvalidRequest, "No.", None, "INVALID_REQUEST")
