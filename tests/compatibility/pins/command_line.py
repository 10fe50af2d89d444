"""The commands, with their flags, arguments, defaults and variables."""

import click

from compatibility.pins.bounds import narrowings
from support.commands import main

_WIDER_TYPES = {"integer": ("float", "text"), "float": ("text",), "file": ("path",), "directory": ("path",)}


def describe_commands():
    """A key is a command, followed by a flag or by `#` and an argument's position."""
    return dict(_walk(click.Context(main, info_name="specserve", **main.context_settings)))


def differences(old, new):
    for key, pin in old.items():
        if key not in new:
            yield f"{key} is gone"
        else:
            yield from (f"{key} {how}" for how in _changes(pin, new[key]))
    for key, now in new.items():
        if key not in old and now.get("required") and key.rpartition(" ")[0] in old:
            yield f"{key} is new and required"


def _walk(context):
    command, path = context.command, context.command_path
    yield path, {"runs_alone": getattr(command, "invoke_without_command", True)}
    parameters = command.get_params(context)
    for position, argument in enumerate(p for p in parameters if isinstance(p, click.Argument)):
        yield f"{path} #{position}", _describe(argument)
    for option in (p for p in parameters if isinstance(p, click.Option)):
        yield from ((f"{path} {flag}", _describe(option)) for flag in option.opts)
        yield from ((f"{path} {flag}", _describe(option) | {"turns_off": True}) for flag in option.secondary_opts)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _walk(click.Context(command.get_command(context, name), context, name))


def _describe(parameter):
    info = parameter.to_info_dict()
    kind, default = info["type"], info["default"]
    pin = {
        "type": "flag" if info.get("is_flag") else kind["name"].removesuffix(" range").replace("choice", "text"),
        "default": bool(default) if info.get("is_flag") else None if default == () else default,
        **{key: info[key] for key in ("required", "multiple", "nargs", "envvar")},
        **{end: [kind[end], kind[f"{end}_open"]] for end in ("min", "max") if kind.get(end) is not None},
    }
    return pin | ({"choices": list(kind["choices"])} if "choices" in kind else {})


def _changes(old, new):
    for key in ("nargs", "turns_off"):
        if old.get(key) != new.get(key):
            yield f"has {new.get(key)!r} for {key}, not {old.get(key)!r}"
    if old.get("type") != new.get("type") and new.get("type") not in _WIDER_TYPES.get(old.get("type"), ()):
        yield f"has the type {new.get('type')}, not {old.get('type')}"
    if not old.get("required") and old.get("default") != new.get("default"):
        yield f"has the default {new.get('default')!r}, not {old.get('default')!r}"
    if new.get("required") and not old.get("required"):
        yield "has become required"
    yield from (f"has lost {key}" for key in ("multiple", "runs_alone") if old.get(key) and not new.get(key))
    variables = new.get("envvar") or ()
    if old.get("envvar") and old["envvar"] not in ([variables] if isinstance(variables, str) else variables):
        yield f"no longer reads {old['envvar']}"
    yield from narrowings(old, new)
