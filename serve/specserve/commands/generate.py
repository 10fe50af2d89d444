"""`specserve generate`."""

import json
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ..runtime.api.options import OPTIONS
from ..runtime.api.results import Chunk, Reply
from .connection import with_client
from .options import json_option, stacked

if TYPE_CHECKING:
    from ..client import BlockingClient, Prompt

sampling_options = stacked(
    *(
        click.option(
            f"--{name.replace('_', '-')}",
            type=each.type.python_type,
            multiple=bool(each.type.max_items),
            help=each.help,
        )
        for name, each in OPTIONS.items()
        if not each.advanced
    )
)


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

    PROMPT is the user's message, or - to read it from standard input.

    \b
      specserve generate "Why is the sky blue?" --max-tokens 100
    """
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw turns off. Drop one of them.")
    text = sys.stdin.read().removeprefix("\ufeff") if prompt == "-" else prompt
    turns = [("user", text)] if system is None else [("system", system), ("user", text)]
    request: Prompt = text if raw else [{"role": role, "content": content} for role, content in turns]
    if as_json:
        click.echo(json.dumps(asdict(client.generate(request, **options)), ensure_ascii=False))
        return
    chunks, times = [], [time.perf_counter()]
    for chunk in client.stream(request, **options):
        chunks.append(chunk)
        times.append(time.perf_counter())
        click.echo(chunk.text, nl=False, color=True)  # color=True only stops click from editing the text
    click.echo()
    click.echo(summary(chunks, times), err=True)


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
