"""`specserve generate`, and what `chat` shares with it: the flags of the request options, and printing an answer."""

import json
import os
import sys
import time
from collections.abc import Callable, Collection, Generator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...runtime.api.errors import SpecserveError
from ...runtime.api.files import parse_json
from ...runtime.api.option_types import Json, Switch
from ...runtime.api.options import GRAMMAR_OPTIONS, MAX_JSON_LENGTH, OPTIONS, Option
from ...runtime.api.results import Chunk, Reply
from ..progress import say
from ..terminal import LineEnds, output, show, show_in_colour
from ..text_files import NotText, json_fault, read_text, text_of, without_fence
from .options import Decorator, json_option, stacked, with_client

if TYPE_CHECKING:
    from ...client import BlockingClient, Prompt

_MAX_FILE_BYTES = 4 * MAX_JSON_LENGTH


class _TextOrFile(click.ParamType):  # type: ignore[type-arg]
    """A value is the text itself if it has one of the `markers` or is one of the `words`, and else a file's name."""

    name = "text|file"

    def __init__(
        self, markers: str, words: Collection[str] = (), is_json: bool = False, keeps_fence: bool = False
    ) -> None:
        self._markers, self._words, self._is_json, self._keeps_fence = markers, words, is_json, keeps_fence

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        path = os.path.expanduser(value)
        # os.path.exists returns False for a text that is too long to be a file's name, where pathlib would raise.
        if value in self._words or (any(marker in value for marker in self._markers) and not os.path.exists(path)):
            return str(value)
        try:
            if os.path.getsize(path) > _MAX_FILE_BYTES:
                self.fail(f"{value} has more than {_MAX_FILE_BYTES} bytes. Name a smaller file.", param, ctx)
            text = read_text(Path(path))
            text = text if self._keeps_fence else without_fence(text)
            if text.strip() in self._words:
                return text.strip()
            if self._is_json:
                parse_json(text)  # The option's own check would not name the file.
            return text
        except NotText as error:
            self.fail(f"Cannot read {value}: {error.strerror}.", param, ctx)
        except json.JSONDecodeError as error:
            self.fail(f"{value}:{error.lineno}: not valid JSON: {json_fault(error)}.", param, ctx)
        except ValueError as error:
            self.fail(f"Cannot read the JSON in {value}: {error}. Mend that file.", param, ctx)
        except OSError as error:
            choices = "".join(f"{word}, " for word in self._words)
            self.fail(f"Cannot read {value!r}: {error.strerror}. Give {choices}a file, or the text itself.", param, ctx)


_READERS = {"grammar": _TextOrFile(":"), "prediction": _TextOrFile(" \n", keeps_fence=True)}


def request_options(without: Collection[str] = ()) -> Decorator:
    return stacked(*(_flag(each) for name, each in OPTIONS.items() if not each.advanced and name not in without))


def _flag(option: Option) -> Decorator:
    flag, kind = option.name.replace("_", "-"), option.type
    if isinstance(kind, Switch):
        return click.option(f"--{flag}/--no-{flag}", default=None, help=option.help)
    reader = _TextOrFile("{[", kind.words, is_json=True) if isinstance(kind, Json) else _READERS.get(option.name)
    return click.option(
        f"--{flag}",
        type=reader or kind.python_type,
        multiple=bool(kind.max_items),
        callback=lambda _, __, value: None if value == () else value,  # A flag that is not given sets nothing.
        help=option.help,
    )


@click.command()
@click.argument("prompt")
@with_client
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@click.option("--system", help="A system message to put before PROMPT.")
@request_options()
@json_option
def generate(
    client: "BlockingClient", prompt: str, raw: bool, system: str | None, as_json: bool, **options: Any
) -> None:
    """Ask a model one question, and stream its answer.

    PROMPT is the user's message, or - to read it from standard input. Reasoning goes to standard error. Each tool
    call is a line of JSON after the text. An option that takes JSON, a grammar or a prediction also takes the name of a
    file that holds it. If --max-tokens or the end of the context cuts short an answer that is structured or may call
    tools, the exit status is 1.

    \b
      specserve generate "Why is the sky blue?" --max-tokens 100
      specserve generate "Ann is 31." --json-schema person.json
    """
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw turns off. Drop one of them.")
    if not as_json and (options["logprobs"], options["prompt_logprobs"]) != (None, None):
        raise click.UsageError("Log probabilities are printed only with --json. Add it.")
    text = text_of(sys.stdin.buffer.read(), "standard input", keep_line_ends=raw) if prompt == "-" else prompt
    turns = [("user", text)] if system is None else [("system", system), ("user", text)]
    request: Prompt = text if raw else [{"role": role, "content": content} for role, content in turns]
    if as_json:
        reply = client.generate(request, **options)
        output(json.dumps({"format": "specserve-generate", "version": 1, **asdict(reply)}, ensure_ascii=False))
    else:
        reply = _print_stream(client, request, options)
    check_complete(reply, options)


def check_complete(reply: Reply, options: dict[str, Any]) -> None:
    """Raise if a structured answer or a tool call was cut short. Free text is useful even when it is incomplete."""
    may_call = options.get("tools") is not None and options["tool_choice"] != "none"
    is_structured = may_call or any(options.get(name) is not None for name in GRAMMAR_OPTIONS)
    if reply.finish_reason != "length" or not is_structured:
        return
    count = reply.usage.completion_tokens
    if count == options["max_tokens"]:
        raise SpecserveError(f"The answer is incomplete, because it reached --max-tokens {count}. Raise that limit.")
    raise SpecserveError(
        f"The answer is incomplete, because the context was full after {count} of its tokens. "
        "Shorten the prompt, ask for a shorter answer, or build with a larger limits.max_seq_len."
    )


def _print_stream(client: "BlockingClient", request: "Prompt", options: dict[str, Any]) -> Reply:
    chunks: list[Chunk] = []
    summary = print_answer(client.stream(request, **options), chunks)
    reply = Reply.from_chunks(chunks)
    if reply.text or not reply.tool_calls:
        show()
    for call in reply.tool_calls:
        output(json.dumps(call.to_json(), ensure_ascii=False))
    say(summary)
    return reply


def print_answer(
    stream: Generator[Chunk, None, None],
    chunks: list[Chunk],
    coloured: Callable[[Chunk], list[tuple[str, str | None]]] | None = None,
) -> str:
    """Print an answer as it streams, and return a line of statistics on it.

    Each chunk is appended to `chunks`, so the caller has them even if the stream fails. Reasoning goes to standard
    error, dimmed. `coloured` splits a chunk's text into parts, and gives each part a colour.
    """
    times, text_ends, reasoning_ends, in_reasoning = [time.perf_counter()], LineEnds(), LineEnds(), False
    try:
        for chunk in stream:
            chunks.append(chunk)
            times.append(time.perf_counter())
            if chunk.reasoning:
                show(reasoning_ends.joined(chunk.reasoning), nl=False, err=True, dim=True)
                in_reasoning = True
            if in_reasoning and (chunk.text or chunk.finish_reason):
                say(reasoning_ends.rest())
                in_reasoning = False
            if coloured:
                for text, colour in coloured(chunk):
                    show_in_colour(text_ends.joined(text), colour)
            else:
                output(text_ends.joined(chunk.text), nl=False)
    finally:
        stream.close()
        output(text_ends.rest(), nl=False)
        if in_reasoning:
            say(reasoning_ends.rest())
    return _summary(chunks, times)


def _summary(chunks: list[Chunk], times: list[float]) -> str:
    """`times` holds the time of the request, and then the time at which each chunk arrived."""
    reply = Reply.from_chunks(chunks)
    parts = [
        f"{len(reply.token_ids)} tokens ({reply.finish_reason})",
        f"first after {times[1] - times[0]:.2f} s",
    ]
    if later := len(reply.token_ids) - len(chunks[0].token_ids):
        parts.append(f"{later / (times[-1] - times[1]):.1f} tokens/s")
    if reply.speculation.drafted:
        parts.append(f"{reply.speculation.accepted} of {reply.speculation.drafted} drafted tokens accepted")
        parts.append(f"{reply.speculation.tokens_per_round:.1f} tokens a round")
    return ", ".join(parts)
