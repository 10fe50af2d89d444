"""`specserve push` and `specserve pull`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from specserve.cli.commands.options import json_option, print_json
from specserve.cli.progress import say
from specserve.cli.terminal import output
from specserve.machine.packages import require_extra

from .build import force_option
from .options import names_a_model

if TYPE_CHECKING:
    from ..store.transfer import Published

REPORT_VERSION = 1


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

    _report(transfer.push(folder, url, overwrite, force), "Sent", as_json)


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
    _report(transfer.pull(url, out, force), "Fetched", as_json)
    say(f"Serve it with: specserve serve {shlex.quote(str(out.absolute()))}")


def _report(copy: "Published", verb: str, as_json: bool) -> None:
    total = sum(record["size"] for record in copy.files.values())
    say(f"{verb} {copy.moved / 2**20:,.1f} MiB of the repository's {total / 2**20:,.1f} MiB.")
    if copy.private:
        say("Note: the repository is private, so only you can read this copy. `chmod -R go+rX` opens it to others.")
    report = {"version": REPORT_VERSION, "reference": copy.reference, "bytes": total, "bytes_moved": copy.moved}
    print_json(report) if as_json else output(copy.reference)
