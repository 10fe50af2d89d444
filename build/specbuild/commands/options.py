"""Arguments and options of the commands that take a recipe, or the models in its place."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from specserve.cli.commands.options import stacked
from specserve.cli.progress import say
from specserve.runtime.api.manifest import FILE_NAME
from specserve.runtime.backends import BACKENDS, default_backend

from ..errors import RecipeError

if TYPE_CHECKING:
    from ..recipe import Recipe


def names_a_model(text: str) -> bool:
    """Whether the text is a checkpoint's folder, or looks more like a hub id than like a mistyped path."""
    if os.path.exists(text):
        signs = ("config.json", "adapter_config.json", "*.gguf")
        return any(any(Path(text).glob(sign)) for sign in signs) and not is_repository(text)
    is_an_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII) and not re.search(r"(?i)\.(ya?ml|json)$", text)
    return bool(is_an_id) and not os.path.exists(os.path.dirname(text))


def is_repository(text: str) -> bool:
    return os.path.isfile(os.path.join(text, FILE_NAME))


class ModelsPath(click.Path):
    """The path of a recipe or a repository. If a model is given instead, the error says how to use that model."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if ctx and (mistake := self._mistake(os.fspath(value), ctx.command)):
            raise click.UsageError(mistake, ctx)
        return super().convert(value, param, ctx)

    def _mistake(self, text: str, command: click.Command) -> str:
        if names_a_model(text):
            found = "is a checkpoint's folder" if os.path.exists(text) else "does not exist, and looks like a hub id"
            return f"{text} {found}. {_how_to_name(shlex.quote(text), command)}"
        if re.fullmatch(r"[\w.-]{2,}:[\w.-]+", text) and not os.path.exists(text):
            found = "does not exist, and looks like an Ollama tag. Models come from the Hugging Face hub or a folder"
            return f"{text} {found}. {_how_to_name('ORG/MODEL', command)}"
        if not self.dir_okay and is_repository(text):
            return (
                f"{text} is a built repository, and `{command.name}` needs its recipe. To use the repository itself, "
                f"run `specserve serve {shlex.quote(text)}`, or `specserve push` it and deploy the URL."
            )
        return ""


def _how_to_name(model: str, command: click.Command) -> str:
    if any(option.name == "target" for option in command.params):
        return f"Name a model with --target, as in `specserve {command.name} --target {model}`."
    return f"Run `specserve init --target {model}`, and give the recipe that it writes."


def _not_a_count(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    if value and re.fullmatch(r"\d{1,2}(,\d+)*|all", value):
        raise click.BadParameter(
            f"{value!r} is not a model of GPU, such as H100. "
            "In the recipe, `target.tensor_parallel` says how many GPUs to use, and `target.gpus` says which."
        )
    return value


RECIPE = ModelsPath(dir_okay=False, path_type=Path)

gpu_option = click.option(
    "--gpu", callback=_not_a_count, help="Plan for this model of GPU, such as H100, instead of the recipe's."
)
backend_option = click.option("--backend", help="Use this backend instead of the recipe's.")
quantization_option = click.option(
    "--quantization",
    help="How to round the weights of --target, such as int8 or int4, which are faster but change answers.",
)
model_options = stacked(
    click.option(
        "--target",
        help="Run this model without a recipe: a hub id or a folder. The backend is cpu, or else torch.",
    ),
    click.option("--draft", help="The draft model or trained head for --target: a hub id or a folder."),
    quantization_option,
)


@dataclass(frozen=True)
class NamedModels:
    """The values of `model_options`, which stand for a recipe."""

    target: str
    draft: str | None
    quantization: str | None

    def recipe(self) -> "Recipe":
        """The other backends need a GPU and an engine of their own, so they are never chosen without a recipe."""
        from ..recipe import parse_recipe
        from ..recipe.advice import likely_method
        from ..recipe.starter import Choice, backend_for
        from .choosing import Unreadable, choose

        backend = backend_for(likely_method(self.draft), default_backend())
        target = {"model": self.target, "quantization": self.quantization}
        usual = Choice(backend, target, {"model": self.draft} if self.draft else {})
        recipe = parse_recipe(usual.recipe)
        try:
            choice, errors = choose(usual, in_process_first=True)
        except Unreadable:  # The build says why.
            return recipe
        if errors:
            return recipe
        if not BACKENDS[choice.backend].in_process:
            flags = {"--target": self.target, "--draft": self.draft, "--quantization": self.quantization}
            command = shlex.join(word for pair in flags.items() if pair[1] for word in map(str, pair))
            raise RecipeError(
                f"Without a recipe, no backend runs {self.target}{' with that draft' * bool(self.draft)}. "
                f"The {choice.backend} backend does, on a GPU. "
                f"Run `specserve init {command}`, and then `specserve serve recipe.yaml`."
            )
        if choice.backend != backend:
            say(f"Note: The {backend} backend does not run this, so it runs on {choice.backend}.")
        return parse_recipe(choice.recipe)


def named_models(arguments: dict[str, Any]) -> NamedModels | None:
    """Take the values of `model_options` out of a command's arguments. Return None if --target was not given."""
    target, draft, quantization = (arguments.pop(name) for name in ("target", "draft", "quantization"))
    if draft and not target:
        raise click.UsageError("--draft needs --target. In a recipe, the draft is `draft.model`.")
    if quantization and not target:
        raise click.UsageError("--quantization needs --target. In a recipe, it is `target.quantization`.")
    return None if target is None else NamedModels(target, draft, quantization)
