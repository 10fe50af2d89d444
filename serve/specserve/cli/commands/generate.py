"""`specserve generate`."""

import json
import sys
import time
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ...runtime.api.errors import SpecserveError
from ...runtime.api.options import GRAMMAR_OPTIONS
from ...runtime.api.results import Chunk, Reply
from ..progress import say
from ..terminal import LineEnds, output, show, show_in_colour
from ..text_files import text_of
from .connection import with_client
from .options import json_option
from .request_options import request_options

if TYPE_CHECKING:
    from ...client import BlockingClient, Prompt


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
    call is a line of JSON after the text. An option that takes JSON or a grammar also takes the name of a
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
    """Free text is of use as far as it goes, but a part of a JSON value or of a call is not."""
    may_call = options.get("tools") is not None and options["tool_choice"] != "none"
    has_form = may_call or any(options.get(name) is not None for name in GRAMMAR_OPTIONS)
    if reply.finish_reason != "length" or not has_form:
        return
    count = reply.usage.completion_tokens
    if count == options["max_tokens"]:
        raise SpecserveError(f"The answer is incomplete, because it reached --max-tokens {count}. Raise that limit.")
    raise SpecserveError(
        f"The answer is incomplete, because the context was full after {count} of its tokens. "
        "Shorten the prompt, ask for a shorter answer, or build with a larger limits.max_seq_len."
    )


def _print_stream(client: "BlockingClient", request: "Prompt", options: dict[str, Any]) -> Reply:
    chunks, times = [], [time.perf_counter()]
    with closing(ReasoningDisplay()) as reasoning, closing(TextDisplay()) as display:
        for chunk in client.stream(request, **options):
            chunks.append(chunk)
            times.append(time.perf_counter())
            reasoning.show(chunk)
            display.write(chunk.text)
    reply = Reply.from_chunks(chunks)
    if reply.text or not reply.tool_calls:
        show()
    for call in reply.tool_calls:
        output(json.dumps(call.to_json(), ensure_ascii=False))
    say(summary(chunks, times))
    return reply


class ReasoningDisplay:
    """Shows an answer's reasoning dimly on standard error, so that standard output holds only the answer."""

    def __init__(self) -> None:
        self._is_open, self._ends = False, LineEnds()

    def show(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            show(self._ends.joined(chunk.reasoning), nl=False, err=True, dim=True)
            self._is_open = True
        if chunk.text or chunk.finish_reason:
            self.close()

    def close(self) -> None:
        if self._is_open:
            say(self._ends.rest())
            self._is_open = False


class TextDisplay:
    """Prints an answer's text as its pieces come."""

    def __init__(self) -> None:
        self._ends = LineEnds()

    def write(self, text: str) -> None:
        output(self._ends.joined(text), nl=False)

    def write_in_colour(self, text: str, colour: str | None) -> None:
        show_in_colour(self._ends.joined(text), colour)

    def close(self) -> None:
        output(self._ends.rest(), nl=False)


def summary(chunks: list[Chunk], times: list[float]) -> str:
    """One line on a streamed answer. `times` holds when it was asked for, then when each chunk came."""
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
