"""`specserve push` and `specserve pull`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from specserve.commands.options import json_option
from specserve.extras import require_extra
from specserve.progress import say

if TYPE_CHECKING:
    from ..store.transfer import Published

REPORT_VERSION = 1


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("url")
@click.option("--overwrite", is_flag=True, help="Also send the files that are there, to mend a damaged copy.")
@json_option
def push(folder: Path, url: str, overwrite: bool, as_json: bool) -> None:
    """Copy a repository to a store, and print a reference to exactly that build.

    URL is s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///FOLDER.

    \b
      specserve push repo s3://models/chat
    """
    require_extra("remote", "Pushing")
    from ..store import transfer

    _report(transfer.push(folder, url, overwrite), "Sent", as_json)


@click.command()
@click.argument("url")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@json_option
def pull(url: str, out: Path, as_json: bool) -> None:
    """Fetch a pushed repository, and check every file.

    URL is a reference that `push` printed, or the URL that it was given, for the latest push there.

    \b
      specserve pull s3://models/chat --out repo
    """
    require_extra("remote", "Pulling")
    from ..store import transfer

    out = out.expanduser()
    _report(transfer.pull(url, out), "Fetched", as_json)
    say(f"Serve it with: specserve serve {shlex.quote(str(out.absolute()))}")


def _report(copy: "Published", verb: str, as_json: bool) -> None:
    total = sum(record["size"] for record in copy.files.values())
    say(f"{verb} {copy.moved / 2**20:,.1f} MiB of the repository's {total / 2**20:,.1f} MiB.")
    report = {"version": REPORT_VERSION, "reference": copy.reference, "bytes": total, "bytes_moved": copy.moved}
    click.echo(json.dumps(report, indent=2) if as_json else copy.reference)
