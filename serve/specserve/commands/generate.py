"""`specserve generate`."""

import json
import sys
import time
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ..progress import say
from ..runtime.api.results import Chunk, Reply
from ..terminal import LineEnds, output, show, show_in_colour, visible
from ..textfile import text_of
from .connection import with_client
from .options import json_option
from .request_options import request_options

if TYPE_CHECKING:
    from ..client import BlockingClient, Prompt

sampling_options = request_options()
printable = visible  # Programs may import it by this earlier name.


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
    """Ask a model one question, and stream its answer.

    PROMPT is the user's message, or - to read it from standard input. Reasoning goes to standard error. Each tool
    call is a line of JSON after the text. An option that takes JSON or a grammar also takes the name of a
    file that holds it.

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
        output(json.dumps(asdict(client.generate(request, **options)), ensure_ascii=False))
        return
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
