"""Reading a request's body, with no server."""

import pytest

from specserve import ContextLengthExceeded
from specserve.gateway.errors import ApiError, translated
from specserve.gateway.requests import read_completion


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": [0.5] * 5000}, "prompt"),
        ({"prompt": [None, *["a"] * 5000]}, "prompt"),
        ({"messages": [0] * 5000}, "messages"),
        ({"prompt": "a", "stream_options": {str(n): 1 for n in range(5000)}}, "stream_options"),
        ({"prompt": "a", "stream_options": {"include_usage": 1}}, "include_usage"),
        ({"prompt": "a", "n": True}, "n"),
        ({"prompt": "a", "seed": 2**64}, "seed"),
        ({"messages": [{}], "echo": True}, "echo"),
        ({}, "prompt"),
    ],
)
def test_a_bad_field_is_named_without_listing_every_bad_item(body, param):
    with pytest.raises(ApiError, match=f"^{param} ") as caught:
        read_completion(body, chat="messages" in body)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert not caught.value.__cause__ or caught.value.__cause__.error_count() < 10


@pytest.mark.parametrize(
    ("message", "param", "told"),
    [
        ("text_input has 9 tokens.", "text_input", "prompt has 9 tokens."),
        ("With input_ids the prompt has 9 tokens.", "input_ids", "With input_ids the prompt has 9 tokens."),
    ],
)
def test_a_refusal_gets_the_apis_name_for_its_parameter(message, param, told):
    error = translated(ContextLengthExceeded(message, param=param))
    assert (str(error), error.param, error.code) == (told, "prompt", "context_length_exceeded")
