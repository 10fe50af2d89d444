"""`specserve chat`."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from ..progress import say
from ..runtime.api.errors import ContextLengthExceeded, InvalidRequest, SpecserveError
from ..runtime.api.results import Chunk
from .connection import with_client
from .generate import ReasoningDisplay, printable, summary
from .request_options import request_options

if TYPE_CHECKING:
    from ..client import BlockingClient

_COLOURS = {"model": "green", "lookup": "cyan", "grammar": "yellow", "target": None}
_LONG_NAMES = {"model": "draft model", "lookup": "prompt lookup"}
_HELP = (
    "/clear forgets the conversation, /colour shows where tokens came from, /exit or Ctrl-D leaves. "
    "Ctrl-C stops an answer."
)
# It cannot run a tool, and has nowhere to show log probabilities.
_UNSUITED = ("tools", "tool_choice", "parallel_tool_calls", "logprobs", "prompt_logprobs")


@click.command()
@with_client
@click.option("--system", help="A system message to begin with.")
@click.option(
    "--colour",
    "--color",
    is_flag=True,
    help="Colour text by its source: the draft model, lookup, a grammar or the target.",
)
@request_options(without=_UNSUITED)
def chat(client: "BlockingClient", system: str | None, colour: bool, **options: Any) -> None:
    """Talk with a model in the terminal.

    A line that ends in a backslash is continued on the next.
    """
    info = client.describe()
    if info.chat is False:
        raise InvalidRequest(f"{info.name} has no chat template. Use `specserve generate --raw`.")
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
    say(f"{info.name}. {_HELP}")
    conversation = Conversation(client, system, options)
    conversation.set_colour(colour)
    for text in _questions():
        if text in ("/exit", "/quit"):
            return
        if text == "/clear":
            conversation.turns.clear()
        elif text in ("/colour", "/color"):
            conversation.set_colour(not conversation.colour)
        elif re.fullmatch(r"/\w+", text):
            say(_HELP)
        elif text:
            conversation.ask(text)


def _questions() -> Iterator[str]:
    while True:
        try:
            lines = [input("> " * sys.stdin.isatty())]
            while lines[-1].endswith("\\"):
                lines[-1:] = [lines[-1][:-1], input(". " * sys.stdin.isatty())]
        except KeyboardInterrupt:
            say("")
            continue
        except EOFError:
            return
        yield "\n".join(lines).removeprefix("\ufeff").strip()


class Conversation:
    def __init__(self, client: "BlockingClient", system: str | None, options: dict[str, Any]) -> None:
        self.turns: list[dict[str, str]] = []
        self.colour = False
        self._client = client
        self._opening = [{"role": "system", "content": system}] if system else []
        self._options: dict[str, Any] = options | ({"max_tokens": 1024} if options["max_tokens"] is None else {})

    def set_colour(self, colour: bool) -> None:
        self.colour = colour
        if colour:
            legend = (click.style(_LONG_NAMES.get(source, source), fg=fg) for source, fg in _COLOURS.items())
            click.echo(", ".join(legend), err=True, color=True)

    def ask(self, text: str) -> None:
        question, chunks = {"role": "user", "content": text}, list[Chunk]()
        try:
            note = self._answer(question, chunks)
        except KeyboardInterrupt:
            note = "Stopped."
        except SpecserveError as error:
            note = f"Error: {error}"
        click.echo()
        click.echo(click.style(note, dim=True), err=True)
        if chunks:
            self.turns += [question, {"role": "assistant", "content": "".join(chunk.text for chunk in chunks)}]

    def _answer(self, question: dict[str, str], chunks: list[Chunk]) -> str:
        times, reasoning = [time.perf_counter()], ReasoningDisplay()
        for chunk in self._stream(question):
            chunks.append(chunk)
            times.append(time.perf_counter())
            reasoning.show(chunk)
            for text, source in by_source(chunk):
                shown = printable(text)
                click.echo(click.style(shown, fg=_COLOURS[source]) if self.colour else shown, nl=False, color=True)
        return summary(chunks, times)

    def _stream(self, question: dict[str, str]) -> Iterator[Chunk]:
        """Leave out the oldest turns until the conversation fits. If it never does, they are all kept."""
        for skipped in range(0, len(self.turns) + 1, 2):
            with closing(
                self._client.stream([*self._opening, *self.turns[skipped:], question], **self._options)
            ) as chunks:
                try:
                    first = next(chunks)
                except ContextLengthExceeded:
                    if skipped < len(self.turns):
                        continue
                    raise
                if skipped:
                    say(f"The context is full, so the oldest {skipped} messages are forgotten.")
                    del self.turns[:skipped]
                yield first
                yield from chunks
                return


def by_source(chunk: Chunk) -> list[tuple[str, str]]:
    """The chunk's text in parts, each with where its tokens came from."""
    path = [node for node in chunk.round.nodes if node.accepted] if chunk.round else []
    runs = [(source, list(nodes)[-1].text_end) for source, nodes in groupby(path, lambda node: node.source)]
    parts, start = [], 0
    for source, end in (*runs, ("target", len(chunk.text))):
        parts.append((chunk.text[start:end], source))
        start = end
    return [part for part in parts if part[0] or not chunk.round]
