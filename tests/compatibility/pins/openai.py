"""What the gateway answers to a request."""

import json

from compatibility.pins.shapes import shape_of
from support.commands import http


def ask(address, key, method, route, body=None):
    """The status, the shape of the answer, and the fields of an error that a program would branch on."""
    status, text = http(address, route.removeprefix("/"), body, {"Authorization": f"Bearer {key}"}, method)
    if text.startswith("data: "):
        *events, last = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
        assert last == "[DONE]", text
        answer = [json.loads(event) for event in events]
    else:
        answer = json.loads(text) if text else None
    error = {name: answer["error"][name] for name in ("type", "param", "code")} if status >= 400 and answer else {}
    error = {name: value for name, value in error.items() if value}  # One that was null may be given a value.
    return {"status": status, "error": error, "shape": shape_of(answer)}
