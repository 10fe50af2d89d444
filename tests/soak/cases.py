"""Each kind of request at its stated limit, and just past it."""

import json
from dataclasses import dataclass

from soak.models import VOCABULARY, function, user
from specserve.client._protocol import add_input, encode_options
from specserve.gateway.limits import BODY_LIMIT, MAX_BODY_BYTES, MAX_FLOATS, MAX_NUMBER_LENGTH
from specserve.runtime.api import options as limits
from specserve.runtime.api.limits import MAX_CHOICES, MAX_PROMPT_LOGPROBS, MAX_TEXT_BYTES, MAX_TOOLS, MESSAGES_LIMIT
from specserve.runtime.text.chat.messages import MAX_DEPTH, MAX_MESSAGES
from specserve.runtime.text.generator import MAX_TOKENIZED
from support.checkpoints import END, EOT, START

CONTEXT = 8192
MIB = 2**20


@dataclass
class Case:
    name: str
    is_served: bool
    route: str | None  # None for gRPC
    request: object  # the body, or the gRPC message


def compact(data):
    return json.dumps(data, separators=(",", ":"))


def web(name, is_served, route, **body):
    limit = {"/tokenize": {}, "/detokenize": {}, "/v1/responses": {"max_output_tokens": 1}}.get(
        route, {"max_tokens": 1}
    )
    return Case(name, is_served, route, compact(limit | body).encode())


def chat(name, is_served, messages=None, **body):
    return web(name, is_served, "/v1/chat/completions", messages=messages or [user("Hi")], **body)


def completion(name, is_served, prompt="Hi", **body):
    return web(name, is_served, "/v1/completions", prompt=prompt, **body)


def grpc(name, is_served, **inputs):
    """The inputs go to the server unchecked, as another program's would."""
    request = encode_options({"max_tokens": 1}, stream=False)
    for key, value in inputs.items():
        values = value if isinstance(value, list) else [value]
        add_input(request, key, "BYTES" if isinstance(values[0], str) else "INT32", values)
    return Case(f"gRPC: {name}", is_served, None, request)


def junk(value):
    return [user("Hi", extra=value)]


def padded(length, make):
    """`make` takes a string, and its result is this long as the client's JSON."""
    return make("x" * (length - len(json.dumps(make("")))))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def object_schema(count):
    return {"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(count)}}


def sized_cases(past):
    """`past` is 0 for the limit itself, and 1 for a step beyond it."""
    fits, step = not past, 64 * past - 32  # Where a limit counts the rest of the request too, `step` allows for that.
    tail = ", past the limit" if past else ", at the limit"
    lists, values = MESSAGES_LIMIT.containers + step, MESSAGES_LIMIT.values + step
    schema = padded(limits.MAX_GRAMMAR_LENGTH + past, lambda text: {"type": "object", "description": text})
    variables = padded(limits.MAX_JSON_LENGTH + past, lambda text: {"unused": [[]] * 50_000, "padding": text})
    stops = [f"{number:03}" + "a" * (limits.MAX_STOP_LENGTH - 3) for number in range(limits.MAX_STOP_STRINGS + past)]
    choices = [f"{number:032}" for number in range(limits.MAX_CHOICE_STRINGS + past)]
    scored = MAX_PROMPT_LOGPROBS // (1 + limits.MAX_LOGPROBS) // 4 + past
    for case in [
        chat("a body's bytes", fits, junk("x" * (MAX_BODY_BYTES + 4 * step)), n=8),
        chat("lists in an unknown key", fits, junk([[]] * lists), n=8),
        chat("values in an unknown key", fits, junk([0] * values), n=8),
        chat("keys in a message", fits, [user("Hi") | {f"k{number}": 1 for number in range(values // 2)}]),
        chat("nesting", fits, junk(nested(MAX_DEPTH - 2 + past))),
        chat("floating-point numbers", fits, junk([1.2345678901234567e-300] * (MAX_FLOATS + past))),
        chat("long numbers", fits, junk([10 ** (MAX_NUMBER_LENGTH - 1 + past)] * 20_000)),
        chat("lists in metadata", fits, metadata={"a": [[]] * (BODY_LIMIT.containers + step)}),
        web("messages", fits, "/tokenize", messages=[user("a")] * (MAX_MESSAGES + past)),
        web("tools", fits, "/tokenize", messages=[user("a")], tools=list(map(function, range(MAX_TOOLS + past)))),
        web("text to tokenize", fits, "/tokenize", prompt="a" * (MAX_TOKENIZED + past)),
        web("ids to detokenize", fits, "/detokenize", tokens=[70] * (limits.MAX_INPUT_IDS + past)),
        completion("a prompt that fills the context", fits, "a b " * (CONTEXT // 4 - 1) + "xyz" + "!" * past),
        completion("token ids that fill the context", fits, [71] * (CONTEXT - 1 + past)),
        completion("choices", fits, n=MAX_CHOICES + past, max_tokens=200, ignore_eos=True),
        completion("prompts", fits, [f"{number} " * 200 for number in range(MAX_CHOICES + past)]),
        completion("stop strings", fits, stop=stops, max_tokens=500, ignore_eos=True),
        completion("biases", fits, logit_bias=dict.fromkeys(range(VOCABULARY + past), 1), max_tokens=200),
        completion("the prompt's logprobs", fits, "x" * scored, n=4, echo=True, logprobs=limits.MAX_LOGPROBS),
        chat("the output's logprobs", fits, logprobs=True, top_logprobs=20 + past, max_tokens=4000, ignore_eos=True),
        chat("a schema's length", fits, json_schema=schema),
        chat("a regular expression's length", fits, regex="[a]" + "a" * (limits.MAX_GRAMMAR_LENGTH - 3 + past)),
        chat("strings to choose from", fits, choice=choices),
        chat("a template's variables", fits, chat_template_kwargs=variables),
        grpc("lists in an unknown key", fits, messages=compact(junk([[]] * lists))),
        grpc("values in an unknown key", fits, messages=compact(junk([0] * values))),
        grpc("bytes of messages", fits, messages=compact(junk("x" * (MAX_TEXT_BYTES + 4 * step)))),
        grpc("stop strings", fits, text_input="Hi", stop_words=stops),
        grpc("choices", fits, text_input="Hi", num_choices=MAX_CHOICES + past),
    ]:
        case.name += tail
        yield case


def other_cases():
    """These are within the limit of their own size, but too much for the context or for a grammar. Or far past it."""
    call = {"id": "1", "function": {"name": "f", "arguments": compact({"a": [[]] * 300_000})}}
    numbers = {"id": "1", "function": {"name": "f", "arguments": f'{{"a": [{",".join(["9" * 4299] * 3800)}]}}'}}
    never_end = {END: -100, EOT: -100}
    large_tools = [function(number, **object_schema(50)["properties"]) for number in range(MAX_TOOLS)]
    few_tools = list(map(function, range(40)))
    # Showing that no two of these patterns overlap takes the grammar's compiler many seconds.
    slow_schema = {"patternProperties": {f"^(a|b)*a(a|b){{12}}x{number}$": {} for number in range(300)}}
    yield chat("1 MiB of nested lists, n 8", False, junk([[[]]] * (MIB // 5)), n=8)
    yield chat("15 MiB of nested lists, n 8", False, junk([[[]]] * (3 * MIB)), n=8)
    yield completion("4 MiB of token ids, n 32", False, [1] * (2 * MIB - 16), n=32)
    yield completion("32 prompts of 60,000 token ids", False, [[1] * 60_000] * 32)
    yield completion("15 MiB of text in one word", False, "x" * (15 * MIB))
    yield chat("15 MiB of spelled control tokens", False, [user("<|end|>" * (2 * MIB))])
    yield chat("15 MiB of JSON in calls' arguments", False, [{"role": "assistant", "tool_calls": [call] * 15}])
    yield chat("200,000 unknown fields", False, **{f"field_{number}": 1 for number in range(200_000)})
    yield chat("10,000 messages", False, [user("a")] * MAX_MESSAGES)
    yield chat("1 MiB of tools", False, tools=large_tools, tool_choice="required", n=32)
    yield chat("6,000 tools", False, tools=list(map(function, range(6000))))
    yield chat("a schema that is slow to compile", False, json_schema=slow_schema)
    yield chat("an ambiguous grammar", True, grammar="start: a\na: a a | /./", max_tokens=60, logit_bias=never_end)
    yield chat("4,000 control tokens in the output", True, logit_bias={START: 100}, max_tokens=4000)
    yield chat("16 MiB of numbers in a call's arguments", False, [{"role": "assistant", "tool_calls": [numbers]}])
    yield chat("40 tools, of which one is required, n 32", True, tools=few_tools, tool_choice="required", n=32)
    yield chat("a schema with 200 properties, n 32", True, json_schema=object_schema(200), n=32)
    yield web("10,000 items", False, "/v1/responses", input=[user("a")] * MAX_MESSAGES)
    yield web(
        "4 MiB of metadata, streamed",
        True,
        "/v1/responses",
        input="Hi",
        metadata={"a": "x" * (4 * MIB - 99)},
        stream=True,
    )
    yield grpc("15 MiB of nested lists", False, messages=compact(junk([[[]]] * (3 * MIB))))
    yield grpc("16 MiB of text", False, text_input="x " * (MAX_TEXT_BYTES // 2))
    yield grpc("2 million token ids", False, input_ids=[1] * limits.MAX_INPUT_IDS)
    yield grpc("2 million token ids as prompts", False, prompts=compact([[1] * (limits.MAX_INPUT_IDS - 9)]))
    yield grpc("16 MiB of strings to choose from", False, text_input="Hi", choice=["x" * 4096] * 4096)
    yield grpc("1 MiB of lists as tools", False, messages=compact([user("Hi")]), tools=compact([[]] * (MIB // 3 - 1)))


def every_case():
    yield from sized_cases(past=0)
    yield from sized_cases(past=1)
    yield from other_cases()
