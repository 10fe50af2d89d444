"""`specserve chat`."""

import re
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...runtime.api.errors import ContextLengthExceeded, InvalidRequest, SpecserveError
from ...runtime.api.results import Chunk, Reply
from ..progress import say
from ..terminal import show, show_in_colour
from ..text_files import lines_of
from .generate import check_complete, print_answer, request_options
from .options import with_client

if TYPE_CHECKING:
    from ...client import BlockingClient

_COLOURS = {"model": "green", "lookup": "cyan", "grammar": "yellow", "target": None}
_LONG_NAMES = {"model": "draft model", "lookup": "prompt lookup"}
_HELP = (
    "/clear forgets the conversation, /colour shows where tokens came from, /exit or Ctrl-D leaves. "
    "Ctrl-C stops an answer, and Alt-Enter starts a new line."
)
_COMMANDS = ("/clear", "/colour", "/exit", "/help")
# These request options get no flag, because `chat` cannot run a tool, show log probabilities or predict every answer.
_OMITTED_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "logprobs", "prompt_logprobs", "prediction")


@click.command()
@with_client
@click.option("--system", help="A system message to begin with.")
@click.option(
    "--colour",
    "--color",
    is_flag=True,
    help="Colour text by its source: the draft model, lookup, a grammar or the target.",
)
@click.option(
    "--history",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="SPECSERVE_CHAT_HISTORY",
    show_envvar=True,
    help="Keep what you type in this file, which only you can read, to recall it in later runs.",
)
@request_options(without=_OMITTED_OPTIONS)
def chat(client: "BlockingClient", system: str | None, colour: bool, history: Path | None, **options: Any) -> None:
    """Talk with a model in the terminal.

    Enter sends a message, and pasted lines stay one message. To start a new line, press Alt-Enter or end the line with
    a backslash. The arrow keys edit and recall. Nothing is saved without --history. From a pipe, each line is a
    message.

    \b
      specserve chat --url 127.0.0.1:8001
      specserve chat --target HuggingFaceTB/SmolLM2-360M-Instruct
    """
    info = client.describe()
    if info.chat is False:
        raise InvalidRequest(f"{info.name} has no chat template. Use `specserve generate --raw`.")
    say(f"{info.name}. {_HELP}")
    conversation = Conversation(client, system, options)
    conversation.set_colour(colour)
    for text in questions(_COMMANDS, history):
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


class Conversation:
    def __init__(self, client: "BlockingClient", system: str | None, options: dict[str, Any]) -> None:
        self.turns: list[dict[str, str]] = []
        self.colour = False
        self._client = client
        self._opening = [{"role": "system", "content": system}] if system else []
        self._options = options

    def set_colour(self, colour: bool) -> None:
        self.colour = colour
        if colour:
            for (source, shade), end in zip(_COLOURS.items(), [", "] * (len(_COLOURS) - 1) + ["\n"], strict=True):
                show_in_colour(_LONG_NAMES.get(source, source), shade, err=True)
                show(end, err=True, nl=False)

    def ask(self, text: str) -> None:
        question, chunks = {"role": "user", "content": text}, list[Chunk]()
        try:
            note = self._answer(question, chunks)
        except KeyboardInterrupt:
            note = "Stopped."
        except SpecserveError as error:
            note = f"Error: {error}"
        show()
        show(note, err=True, dim=True)
        if chunks:
            self.turns += [question, {"role": "assistant", "content": "".join(chunk.text for chunk in chunks)}]

    def _answer(self, question: dict[str, str], chunks: list[Chunk]) -> str:
        summary = print_answer(self._stream(question), chunks, _coloured if self.colour else None)
        check_complete(Reply.from_chunks(chunks), self._options)
        return summary

    def _stream(self, question: dict[str, str]) -> Generator[Chunk, None, None]:
        """Drop the oldest turns until the conversation fits the context. If it never fits, none is dropped."""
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


def _coloured(chunk: Chunk) -> list[tuple[str, str | None]]:
    return [(text, _COLOURS[source]) for text, source in by_source(chunk)]


def by_source(chunk: Chunk) -> list[tuple[str, str]]:
    """Split the chunk's text into parts, each with the drafter that proposed it or else `target`."""
    path = [node for node in chunk.round.nodes if node.accepted] if chunk.round else []
    runs = [(source, list(nodes)[-1].text_end) for source, nodes in groupby(path, lambda node: node.source)]
    parts, start = [], 0
    for source, end in (*runs, ("target", len(chunk.text))):
        parts.append((chunk.text[start:end], source))
        start = end
    return [part for part in parts if part[0] or not chunk.round]


def questions(commands: Sequence[str], history: Path | None) -> Iterator[str]:
    """Yield each message, from an editor on a terminal or line by line from a pipe. Ctrl-C drops the current one."""
    line = input if sys.stdin.isatty() else partial(_piped_line, lines_of(sys.stdin.buffer, "standard input"))
    read: Callable[[], str] = partial(_continued_line, line)
    if sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty()):
        from .chat_editor import Editor

        read = Editor(commands, history).read
    while True:
        try:
            text = read()
        except KeyboardInterrupt:
            say("")
            continue
        except EOFError:
            return
        yield text.strip()


def _continued_line(line: Callable[[str], str]) -> str:
    lines = [line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], line(". ")]
    return "\n".join(lines)


def _piped_line(lines: Iterator[str], _prompt: str) -> str:
    if (line := next(lines, None)) is None:
        raise EOFError
    return line
