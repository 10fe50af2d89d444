"""Writes a self-contained Triton model repository."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

import specserve
from specserve.runtime.api.manifest import EngineEntry, Footprint, Manifest, Role
from specserve.runtime.backends import BACKENDS
from specserve.runtime.text.tokenizer_files import TEMPLATE_FILE, TOOL_TEMPLATE_FILE

from .backends.builder import Builder, HeadBuilder
from .models.plan import Plan, generation_defaults
from .store.cache import Entry
from .store.output import Output, replacing
from .store.templates import describe_in, public_code, read_config, write_config


def write_repository(
    plan: Plan, builder: Builder, engines: Mapping[Role, Entry], adapters: Mapping[str, Entry], out: Output
) -> None:
    with replacing(out) as staging:
        manifest = _manifest(plan, builder.install(engines, staging), builder.footprint())
        if head := plan.head:
            path = f"{manifest.name}/1/head" if plan.separate_head else None
            if path:
                staging.add(engines["draft"], path)
            manifest = replace(manifest, head=head.manifest_entry(path, cast(HeadBuilder, builder).head_settings(head)))
        for each in plan.adapters:
            manifest.adapters[each.name] = each.manifest_entry(f"{manifest.name}/1/adapters/{each.name}")
            staging.add(adapters[each.name], manifest.adapters[each.name].path)
        _write_public_model(plan, manifest, staging.root)
        staging.manifest = manifest.to_json()


def _manifest(plan: Plan, engines: Mapping[Role, EngineEntry], footprint: list[Footprint]) -> Manifest:
    recipe = plan.recipe
    return Manifest(
        name=recipe.model_name,
        backend=recipe.backend,
        built_by=f"specserve {specserve.__version__}",
        tokenizer=f"{recipe.model_name}/1/tokenizer",
        end_ids=plan.chat.end_ids,
        max_batch_size=recipe.limits.max_batch_size,
        max_draft_tokens=recipe.speculation.max_draft_tokens,
        prompt_lookup=recipe.speculation.prompt_lookup and "lookup" in BACKENDS[recipe.backend].draft_methods,
        target=engines["target"],
        draft=engines.get("draft"),
        instances=recipe.instances,
        engine_timeout=recipe.limits.engine_timeout,
        max_queue=recipe.limits.max_queue,
        max_num_tokens=recipe.limits.max_num_tokens,
        sampling_defaults=recipe.sampling_defaults,
        chat=plan.chat.settings,
        generation_defaults=generation_defaults(plan.target.checkpoint, BACKENDS[recipe.backend]),
        footprint=footprint,
        nodes=recipe.target.nodes,
        draft_tokenizer=f"{recipe.model_name}/1/draft_tokenizer" if plan.draft_chat else None,
    )


def _write_public_model(plan: Plan, manifest: Manifest, root: Path) -> None:
    config = read_config("public")
    config.name = manifest.name
    config.instance_group[0].count = manifest.instances
    describe_in(config, manifest, plan.chat.format)
    write_config(config, root)
    copies = {root / name: path for name, path in public_code(manifest.name).items()}
    for folder, model in zip((manifest.tokenizer, manifest.draft_tokenizer), plan.models, strict=False):
        if folder:
            copies |= {root / folder / name: path for name, path in model.checkpoint.tokenizer.files.items()}
    for destination, source in copies.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)
    if template := plan.recipe.chat.template:  # This file takes precedence over any other that holds a template.
        (root / manifest.tokenizer / TEMPLATE_FILE).write_text(template, encoding="utf-8", newline="")
        (root / manifest.tokenizer / TOOL_TEMPLATE_FILE).unlink(missing_ok=True)
