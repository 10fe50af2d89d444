"""`specserve check`."""

from dataclasses import asdict
from pathlib import Path

import click

from specserve.cli.commands.options import json_option, print_json
from specserve.cli.terminal import show

from .build import open_build
from .options import RECIPE, backend_option, gpu_option


@click.command()
@click.argument("recipe", type=RECIPE)
@gpu_option
@backend_option
@json_option
def check(recipe: Path, gpu: str | None, backend: str | None, as_json: bool) -> None:
    """Check that a recipe can be built.

    This needs no GPU and downloads no weights. Exits with status 1 if a build would be refused, and 2 if the recipe
    cannot be read.

    \b
      specserve check recipe.yaml --gpu H100
    """
    build = open_build(recipe, backend, gpu)
    findings = build.findings()
    errors, warnings = (sum(finding.level == level for finding in findings) for level in ("error", "warning"))
    formats = build.plan.chat.format_names
    if as_json:
        details = {"ok": not errors, "findings": [asdict(finding) for finding in findings], **formats}
        print_json({"format": "specserve-check", "version": 1, "backend": build.plan.recipe.backend, **details})
    else:
        for model in build.plan.models:
            checkpoint = model.checkpoint
            show(
                f"The {model.label}: {checkpoint.architecture}, {checkpoint.vocab_size} tokens, "
                f"quantization {model.quantization}, up to {model.max_seq_len} of context, "
                f"ends at {build.plan.chat.end_ids if model.role == 'target' else checkpoint.end_ids}."
            )
        if head := build.plan.head:
            show(f"The {head.label}: {head.summary}.")
        if formats:
            calls, reasoning = (name or "none" for name in formats.values())
            show(f"Its format for tool calls is {calls}, and for reasoning {reasoning}.")
        for finding in findings:
            show(finding.labelled)
        outcome = "cannot be built" if errors else "can be built"
        show(f"It {outcome} for the {build.plan.recipe.backend} backend. Errors: {errors}. Warnings: {warnings}.")
    if errors:
        raise click.exceptions.Exit(1)
