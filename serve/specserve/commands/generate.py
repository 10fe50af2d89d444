"""`specserve generate`."""

import json
import re
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ..runtime.api.results import Chunk, Reply
from .connection import with_client
from .options import json_option
from .request_options import request_options

if TYPE_CHECKING:
    from ..client import BlockingClient, Prompt

sampling_options = request_options()

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model's text must not drive the terminal.


@click.command()
@click.argument("prompt")
@with_client
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@click.option("--system", help="A system message to put before PROMPT.")
@sampling_options
@json_option
def generate(
    client: "BlockingClient", prompt: str, raw: bool, system: str | None, as_json: bool, **options: Any
) -> None:
    """Stream an answer.

    PROMPT is the user's message, or - to read it from standard input. Reasoning goes to standard error. Each tool
    call is a line of JSON after the text. An option that takes JSON or a grammar takes a file's name too.

    \b
      specserve generate "Why is the sky blue?" --max-tokens 100
      specserve generate "Ann is 31." --json-schema person.json
    """
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw turns off. Drop one of them.")
    if not as_json and (options["logprobs"], options["prompt_logprobs"]) != (None, None):
        raise click.UsageError("Log probabilities are printed only with --json. Add it.")
    text = sys.stdin.read().removeprefix("\ufeff") if prompt == "-" else prompt
    turns = [("user", text)] if system is None else [("system", system), ("user", text)]
    request: Prompt = text if raw else [{"role": role, "content": content} for role, content in turns]
    if as_json:
        click.echo(json.dumps(asdict(client.generate(request, **options)), ensure_ascii=False))
        return
    chunks, times, reasoning = [], [time.perf_counter()], ReasoningDisplay()
    for chunk in client.stream(request, **options):
        chunks.append(chunk)
        times.append(time.perf_counter())
        reasoning.show(chunk)
        click.echo(chunk.text, nl=False, color=True)  # color=True only stops click from editing the text
    reply = Reply.from_chunks(chunks)
    if reply.text or not reply.tool_calls:
        click.echo()
    for call in reply.tool_calls:
        click.echo(json.dumps(call.to_json(), ensure_ascii=False))
    click.echo(summary(chunks, times), err=True)


class ReasoningDisplay:
    """Shows an answer's reasoning dimly on standard error, so that standard output holds only the answer."""

    def __init__(self) -> None:
        self._is_open = False

    def show(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            click.echo(click.style(printable(chunk.reasoning), dim=True), nl=False, err=True)
            self._is_open = True
        if self._is_open and (chunk.text or chunk.finish_reason):
            click.echo(err=True)
            self._is_open = False


def printable(text: str) -> str:
    return _CONTROLS.sub("", text)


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
