"""The commands for stored builds: `specserve push`, `pull` and `cache`."""

import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from specserve.cli.commands.options import json_option, print_json
from specserve.cli.progress import say
from specserve.cli.terminal import output, show
from specserve.machine.packages import require_extra

from .build import force_option
from .options import names_a_model

if TYPE_CHECKING:
    from ..store.cache import Cache, EntrySummary
    from ..store.transfer import Published

_GIB, _DAY = 2**30, 86400


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("url")
@click.option(
    "--overwrite", is_flag=True, help="Also send the files that the store already has, to mend a damaged copy."
)
@click.option(
    "--force", is_flag=True, help="Push even if URL holds another model, or DIR holds more than the build wrote."
)
@json_option
def push(folder: Path, url: str, overwrite: bool, force: bool, as_json: bool) -> None:
    """Upload a model repository to an object store.

    URL is s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///FOLDER. It prints a reference to exactly
    this build, which `pull`, `serve` and `deploy` accept.

    \b
      specserve push repo s3://models/chat
    """
    require_extra("remote", "Pushing")
    from ..store import transfer

    _print_transfer(transfer.push(folder, url, overwrite, force), "Sent", as_json)


def _not_a_model(_: click.Context, __: click.Parameter, url: str) -> str:
    if names_a_model(url):
        raise click.BadParameter(
            f"{url} is not the URL of a store, such as s3://{url}, and `pull` fetches only what `push` sent. If it is "
            f"a model, that is downloaded when it is first used, as by `specserve chat --target {shlex.quote(url)}`."
        )
    return url


@click.command()
@click.argument("url", callback=_not_a_model)
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@force_option
@json_option
def pull(url: str, out: Path, force: bool, as_json: bool) -> None:
    """Fetch a pushed repository, and check every file.

    URL is a reference that `push` printed. The URL that `push` was given also works, and means the latest build there.

    \b
      specserve pull s3://models/chat --out repo
    """
    require_extra("remote", "Pulling")
    from ..store import transfer

    out = out.expanduser()
    _print_transfer(transfer.pull(url, out, force), "Fetched", as_json)
    say(f"Serve it with: specserve serve {shlex.quote(str(out.absolute()))}")


def _print_transfer(copy: "Published", verb: str, as_json: bool) -> None:
    total = sum(record["size"] for record in copy.files.values())
    say(f"{verb} {copy.moved / 2**20:,.1f} MiB of the repository's {total / 2**20:,.1f} MiB.")
    if copy.private:
        say("Note: the repository is private, so only you can read this copy. `chmod -R go+rX` opens it to others.")
    report = {"version": 1, "reference": copy.reference, "bytes": total, "bytes_moved": copy.moved}
    print_json(report) if as_json else output(copy.reference)


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """List or prune the build cache. Set SPECSERVE_CACHE to move it."""
    if context.invoked_subcommand is None:
        context.invoke(list_entries, as_json=as_json)


@cache.command("list")
@json_option
def list_entries(as_json: bool) -> None:
    """List what is cached, least recently used first."""
    opened = _open_cache()
    _print_entries(opened, "entries", opened.summaries(), as_json)


@cache.command()
@click.option(
    "--older-than", type=click.FloatRange(0), metavar="DAYS", help="Remove entries unused for this many days."
)
@click.option(
    "--max-size",
    type=click.FloatRange(0),
    metavar="GIB",
    help="Remove the least recently used entries until the cache is this small.",
)
@click.option("--all", "everything", is_flag=True, help="Remove every entry.")
@json_option
def prune(older_than: float | None, max_size: float | None, everything: bool, as_json: bool) -> None:
    """Remove entries by age or size.

    Files that interrupted builds left behind are always removed. Built repositories and running builds are not
    affected.
    """
    opened = _open_cache()
    used_before = None if older_than is None else time.time() - older_than * _DAY
    max_bytes = -1 if everything else None if max_size is None else max_size * _GIB
    _print_entries(opened, "removed", opened.prune(used_before, max_bytes), as_json)


def _open_cache() -> "Cache":
    require_extra("build", "Reading the cache")
    from ..store.cache import Cache

    return Cache()


def _print_entries(opened: "Cache", what: str, entries: list["EntrySummary"], as_json: bool) -> None:
    if as_json:
        print_json({"version": 1, "cache": str(opened.root), what: list(map(asdict, entries))})
        return
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        show(f"{entry.key}  {entry.size / _GIB:7.2f} GiB  {used}  {entry.kind:19}  {entry.label}")
    show(f"{len(entries)} {what}, {sum(entry.size for entry in entries) / _GIB:.2f} GiB, in {opened.root}")
