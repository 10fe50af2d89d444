"""`specserve doctor`."""

from dataclasses import asdict

import click

from ..terminal import show
from .options import json_option, print_json


@click.command()
@click.option("--backend", help="Exit with status 1 unless this backend can be served here.")
@json_option
def doctor(backend: str | None, as_json: bool) -> None:
    """Show which backends can run on this machine.

    It says what to install for the others, and exits with status 1 if none can run.
    """
    from ...machine.doctor import advice, examine
    from ...runtime.backends import BACKENDS

    if backend not in (None, *BACKENDS):
        raise click.UsageError(f"--backend is {backend!r}, but must be one of {', '.join(BACKENDS)}.")
    facts, backends = examine()
    ok = any(b.serves and b.backend == backend if backend else b.serves or b.in_process for b in backends)
    if as_json:
        details = {
            "facts": {name: {"ok": fact.ok, "found": fact.found, "fix": fact.fix} for name, fact in facts.items()},
            "backends": {each.backend: asdict(each) for each in backends},
        }
        print_json({"format": "specserve-doctor", "version": 1, "ok": ok, "advice": advice(facts, backends), **details})
    else:
        for fact in facts.values():
            show(
                f"{'ok' if fact.ok else '--':4}{fact.name:21}{fact.found}"
                + (f"\n{'':25}{fact.fix}" if fact.fix else "")
            )
        show("".join(f"\n{each.backend:10}{each}" for each in backends))
        show(f"\n{advice(facts, backends)}")
    if not ok:
        raise click.exceptions.Exit(1)
