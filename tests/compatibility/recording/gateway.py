"""Requests for every route and every body field of the release's gateway, taken from its own tables."""

from compatibility.deployment import API_KEY
from compatibility.pins.openai import ask
from specserve import AsyncClient
from specserve.gateway import requests
from specserve.gateway.app import make_app

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
_SHORT = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}
_BODIES = {TEXT: {"prompt": "Hello", **_SHORT}, CHAT: {"messages": [{"role": "user", "content": "Hello"}], **_SHORT}}
_VALUES = {
    "model": ["tiny", "target", "tgi"],
    "n": [2],
    "stream": [True, False],
    "stream_options": [{"include_usage": True}, {"continuous_usage_stats": True}, {"include_obfuscation": False}],
    "max_tokens": [3],
    "max_completion_tokens": [3],
    "ignore_eos": [False],
    "temperature": [0.7],
    "top_p": [0.9, 0],
    "top_k": [5, -1],
    "seed": [7, -7],
    "stop": ["\n", ["a", "b"], ""],
    "presence_penalty": [0.5],
    "frequency_penalty": [0.5],
    "repetition_penalty": [1.1],
    "min_tokens": [1],
    "draft_tokens": [0, 2],
    "user": ["someone"],
    "metadata": [{"team": "search"}],
    "safety_identifier": ["someone"],
    "prompt_cache_key": ["shared"],
    "service_tier": ["auto"],
    "parallel_tool_calls": [False],
}
_OWN_VALUES = {
    TEXT: {"prompt": [["Hi", "Ho"], [40, 41], [[40], [41]]], "echo": [True]},
    CHAT: {
        "messages": [
            [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "Hi", "tool_calls": None}],
            [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        ],
        "echo": [False],
    },
}


def record_routes(address):
    asked = {}
    for route in make_app(AsyncClient(address)).routes:
        for method in sorted(route.methods):
            path = route.path.replace("{name:path}", "tiny")
            asked[f"{method} {path}"] = [API_KEY, method, path, _BODIES.get(path)]
    for path, body in _BODIES.items():
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        asked[f"POST {path} as a stream"] = [API_KEY, "POST", path, body | streaming]
    asked |= {
        "a wrong key": ["not-the-key", "GET", "/v1/models", None],
        "no key for the probe": ["", "GET", "/health", None],
        "an unknown model": [API_KEY, "GET", "/v1/models/another", None],
        "a misspelt field": [API_KEY, "POST", TEXT, _BODIES[TEXT] | {"temprature": 1}],
        "a value out of range": [API_KEY, "POST", TEXT, _BODIES[TEXT] | {"temperature": -1}],
        "an unknown token": [API_KEY, "POST", TEXT, _BODIES[TEXT] | {"prompt": [10**6]}],
    }
    return {name: {"request": request, **ask(address, *request)} for name, request in asked.items()}


def record_fields(address):
    """The values that each field takes, in a request that otherwise is the route's own."""
    assert set(_VALUES) == {*requests._OPTIONS, *requests._OWN_OPTIONS, *requests._READ, *requests._LABELS}
    neutral = {name: list(values) or [None] for name, values in requests._NEUTRAL.items()}
    pins = {}
    for path, body in _BODIES.items():
        for name, values in sorted((_VALUES | neutral | _OWN_VALUES[path]).items()):
            for value in values:
                assert ask(address, API_KEY, "POST", path, body | {name: value})["status"] == 200, (name, value)
            pins[f"{path} {name}"] = values
    return pins
