"""`specserve cache`."""

import json
import time
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from specserve.commands.options import json_option
from specserve.extras import require_extra

if TYPE_CHECKING:
    from ..store.cache import Cache
    from ..store.inventory import Stored

_GIB, _DAY = 2**30, 86400


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """List or prune the build cache. SPECSERVE_CACHE moves it."""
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
@click.option("--older-than", type=click.FloatRange(0), metavar="DAYS", help="Remove what was not used this recently.")
@click.option("--max-size", type=click.FloatRange(0), metavar="GIB", help="Remove the least recently used beyond this.")
@click.option("--all", "everything", is_flag=True, help="Remove every entry.")
@json_option
def prune(older_than: float | None, max_size: float | None, everything: bool, as_json: bool) -> None:
    """Remove what killed builds left, and entries by age or size.

    Repositories stay whole, and so does anything that is being built.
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
        click.echo(json.dumps({"version": 1, "cache": str(opened.root), what: list(map(asdict, entries))}, indent=2))
        return
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        click.echo(f"{entry.key}  {entry.size / _GIB:7.2f} GiB  {used}  {entry.kind:19}  {entry.label}")
    click.echo(f"{len(entries)} {what}, {sum(entry.size for entry in entries) / _GIB:.2f} GiB, in {opened.root}")
