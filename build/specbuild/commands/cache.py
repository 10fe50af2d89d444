"""`specserve cache`."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from specserve.cli.commands.options import json_option, print_json
from specserve.cli.terminal import show
from specserve.machine.packages import require_extra

if TYPE_CHECKING:
    from ..store.cache import Cache
    from ..store.inventory import Stored

_GIB, _DAY = 2**30, 86400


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
    opened = _open()
    from ..store.inventory import stored_entries

    _print(opened, "entries", stored_entries(opened), as_json)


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
    opened = _open()
    from ..store.inventory import prune_entries

    used_before = None if older_than is None else time.time() - older_than * _DAY
    max_bytes = -1 if everything else None if max_size is None else max_size * _GIB
    _print(opened, "removed", prune_entries(opened, used_before, max_bytes), as_json)


def _open() -> "Cache":
    require_extra("build", "Reading the cache")
    from ..store.cache import Cache

    return Cache()


def _print(opened: "Cache", what: str, entries: list["Stored"], as_json: bool) -> None:
    if as_json:
        print_json({"version": 1, "cache": str(opened.root), what: list(map(asdict, entries))})
        return
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        show(f"{entry.key}  {entry.size / _GIB:7.2f} GiB  {used}  {entry.kind:19}  {entry.label}")
    show(f"{len(entries)} {what}, {sum(entry.size for entry in entries) / _GIB:.2f} GiB, in {opened.root}")
