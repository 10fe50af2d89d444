"""Hints for a mistyped command line. Each is made from the commands, options and recipe keys that exist."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches

import click

from .options import names_a_model

# What other tools call a command, and the command line that does the job here.
COMMANDS = {
    "run": "chat --target MODEL",
    **dict.fromkeys(("start", "up", "launch", "server"), "serve"),
    **dict.fromkeys(("ask", "complete", "infer"), "generate"),
    **dict.fromkeys(("create", "new"), "init"),
    **dict.fromkeys(("show", "validate"), "check"),
    **dict.fromkeys(("compile", "download"), "build"),
    **dict.fromkeys(("ps", "status"), "health"),
    **dict.fromkeys(("ls", "list"), "cache list"),
    **dict.fromkeys(("rm", "clean", "prune"), "cache prune"),
    **dict.fromkeys(("env", "collect-env"), "doctor"),
    "benchmark": "bench",
}
# What other tools call an option, and what it may be here: an option, an ARGUMENT or a recipe's key.
OPTIONS = {
    "port": ("--openai-port", "--grpc-port", "--url"),
    **dict.fromkeys(("host", "base-url", "server"), ("--url",)),
    **dict.fromkeys(("model", "m", "model-path", "target"), ("--target", "target.model")),
    **dict.fromkeys(("draft", "draft-model", "speculative-model", "speculative-config"), ("--draft", "draft.model")),
    "num-speculative-tokens": ("--draft-tokens", "speculation.max_draft_tokens"),
    **dict.fromkeys(("tensor-parallel-size", "tp", "tp-size", "gpus", "num-gpus"), ("target.tensor_parallel",)),
    **dict.fromkeys(("max-model-len", "ctx-size", "context-length"), ("limits.max_seq_len",)),
    "max-num-seqs": ("limits.max_batch_size",),
    "gpu-memory-utilization": ("gpu_memory_gib",),
    "served-model-name": ("name",),
    "chat-template": ("chat.template",),
    **dict.fromkeys(("tool-call-parser", "enable-auto-tool-choice"), ("chat.tool_format",)),
    "reasoning-parser": ("chat.reasoning_format",),
    "api-key": ("--api-key-file", "--secret-file"),
    **dict.fromkeys(("o", "output", "output-dir"), ("--out",)),
    **dict.fromkeys(("max-new-tokens", "num-predict"), ("--max-tokens",)),
    "system-prompt": ("--system",),
    "prompt": ("--prompts", "PROMPT"),
    **dict.fromkeys(("recipe", "config"), ("--recipe", "RECIPE")),
    **dict.fromkeys(("repo", "model-repository"), ("--recipe", "DIR")),
    "v": ("--verbose", "--version"),
}
# Click's own cutoff is 0.6 and counts the dashes, so it offers --regex for --target.
_CLOSE = 0.75


def with_hint(error: click.UsageError, root: click.Context, words: Sequence[str]) -> str:
    """The error's message. `words` are those of the whole command line."""
    context, message = error.ctx, error.format_message()
    if isinstance(error, click.NoSuchOption) and context:
        typed = _as_typed(error.option_name, words)
        return f"No such option {typed!r}. {_option_hint(typed, context, words, error.possibilities or ())}".strip()
    if isinstance(error, click.MissingParameter) and context and error.param:
        return "\n".join([message, *_descriptions(error.param.opts, context.command)])
    if isinstance(error, click.BadOptionUsage):
        commands = dict(_commands(root))
        command = next((commands[word] for word in words if word in commands), root.command)
        return "\n".join([message, *_descriptions([error.option_name], command)])
    # Click has no class for the first of these errors before release 8.4, and none for the second.
    if context and (match := re.match(r"No such command '(.*?)'\.", message)):
        return f"{match[0]} {_command_hint(match[1], context)}".strip()
    if context and message.startswith("Got unexpected extra argument"):
        return f"{message}. {_argument_hint(context, message.partition('(')[2][:-1])}".strip()
    return message


def _command_hint(typed: str, context: click.Context) -> str:
    assert isinstance(context.command, click.Group)
    prefix = "" if context.parent is None else f"{context.command.name} "
    known = {name: line for name, line in COMMANDS.items() if line.startswith(prefix)}
    known |= {name: prefix + name for name in context.command.list_commands(context)}
    if typed in ("stop", "down") and not prefix:
        return "A server runs in the foreground. Stop it with Ctrl-C or SIGTERM."
    near = get_close_matches(typed.lower(), known, 1, _CLOSE) or [name for name in known if name.startswith(typed)]
    return _did_you_mean(f"`specserve {known[name]}`" for name in near)


def _option_hint(typed: str, context: click.Context, words: Sequence[str], suggested: Iterable[str]) -> str:
    name = typed.lstrip("-").lower().replace("_", "-")
    flag, command, commands = f"--{name}", context.command, dict(_commands(context.find_root()))
    if flag in _flags(command):
        return _did_you_mean([flag])
    if context.parent is None and (meant := next((word for word in words if word in commands), None)):
        command = commands[meant]
        if flag in _flags(command):
            return f"Options go after the command, as in `specserve {meant} {flag}`."
    if hint := _counterpart(name, command) or _recipe_hint(_keys_named(name)):
        return hint
    if flag in _flags(context.find_root().command):
        return _did_you_mean([f"`specserve {flag}`"])
    longer = sorted(each for each in _flags(command) if len(name) > 2 and each.startswith(flag))
    near = _did_you_mean(longer or [each for each in suggested if get_close_matches(name, [each[2:]], 1, _CLOSE)])
    if owners := [f"`{line}`" for line, other in commands.items() if flag in _flags(other)]:
        return f"It is an option of {_joined(owners, 'and')}. {near}"
    misspelt = (_counterpart(each, command) for each in get_close_matches(name, OPTIONS, cutoff=_CLOSE))
    return near or next(filter(None, misspelt), "")


def _counterpart(name: str, command: click.Command) -> str:
    choices = OPTIONS.get(name, ())
    if flags := [choice for choice in choices if choice in _flags(command)]:
        return "\n".join([_did_you_mean(flags), *_descriptions(flags, command)])
    arguments = " ".join(each.human_readable_name for each in command.params if isinstance(each, click.Argument))
    if argument := next((choice for choice in choices if choice.isupper() and choice in arguments), None):
        return f"Give it as an argument: `specserve {command.name} {argument}`."
    return _recipe_hint([choice for choice in choices if choice[0].islower()])


def _recipe_hint(keys: Sequence[str]) -> str:
    return (
        f"Set {_joined([f'`{key}`' for key in keys], 'or')} in the recipe. `specserve init` writes one." if keys else ""
    )


def _keys_named(name: str) -> list[str]:
    return [key for key in recipe_keys() if key.rpartition(".")[2] == name.replace("-", "_")]


def recipe_keys() -> list[str]:
    """Those that hold a value. The draft's are left out, since they are the target's over again."""
    from ..recipe import Recipe

    keys = []
    for name, field in Recipe.model_fields.items():
        inner = getattr(field.annotation, "model_fields", None)
        keys += [f"{name}.{key}" for key in inner] if inner else [name]
    return [key for key in keys if key not in ("version", "draft")]


def _argument_hint(context: click.Context, extra: str) -> str:
    """The first argument is the one that may have been meant as the model."""
    first, flags = context.params.get("prompt") or extra, _flags(context.command)
    takes_a_prompt = "prompt" in context.params
    if "--recipe" in flags and (names_a_model(first) or os.path.exists(first)):
        flag = "--target" if names_a_model(first) else "--recipe"
        return _did_you_mean(
            [f"`specserve {context.command.name} {flag} {shlex.quote(first)}{' PROMPT' * takes_a_prompt}`"]
        )
    if takes_a_prompt:
        return "Put the whole prompt in quotes."
    if "--recipe" in flags:
        return "Name a model with --target, a recipe with --recipe, or a server with --url."
    return "It uses a running server, which --url names." if "--url" in flags else ""


def _as_typed(option: str, words: Sequence[str]) -> str:
    """Click reads -tp as -t and -p, and names the first of them that it lacks."""
    clusters = (word.partition("=")[0] for word in words if re.match(r"-[A-Za-z]", word) and option[1] in word)
    return option if option.startswith("--") else next(clusters, option)


def _commands(context: click.Context, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    group = context.command
    if isinstance(group, click.Group):
        for name in group.list_commands(context):
            if command := group.get_command(context, name):
                yield prefix + name, command
                yield from _commands(click.Context(command), f"{prefix}{name} ")


def _flags(command: click.Command) -> set[str]:
    options = (each for each in command.params if isinstance(each, click.Option))
    return {"--help", *(flag for option in options for flag in (*option.opts, *option.secondary_opts))}


def _descriptions(flags: Sequence[str], command: click.Command) -> list[str]:
    helps = {flag: each.help for each in command.params if isinstance(each, click.Option) for flag in each.opts}
    return [f"  {flag}: {helps[flag]}" for flag in flags if helps.get(flag)]


def _did_you_mean(choices: Iterable[str]) -> str:
    return f"Did you mean {_joined(found, 'or')}?" if (found := list(dict.fromkeys(choices))) else ""


def _joined(items: Sequence[str], word: str) -> str:
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else items[0]
