"""The keys of the recipe's JSON Schema, with their types, defaults, ranges and choices."""

import json

from compatibility.pins.bounds import narrowings
from support.commands import cli

_ENDS = {
    "minimum": ("min", False),
    "exclusiveMinimum": ("min", True),
    "maximum": ("max", False),
    "exclusiveMaximum": ("max", True),
}


def describe_keys():
    schema = json.loads(cli("schema").stdout)
    return dict(_keys(schema, schema, ""))


def differences(old, new):
    for key, pin in old.items():
        if key not in new:
            yield f"{key} is gone"
            continue
        now = new[key]
        if lost := set(pin["types"]) - {*now["types"], *(["integer"] if "number" in now["types"] else [])}:
            yield f"{key} no longer takes {sorted(lost)}"
        if now["required"] and not pin["required"]:
            yield f"{key} has become required"
        if "default" in pin and now.get("default") != pin["default"]:
            yield f"{key} has the default {now.get('default')!r}, not {pin['default']!r}"
        yield from (f"{key} {how}" for how in narrowings(pin, now))
    for key, now in new.items():
        if key not in old and now["required"] and key.rpartition(".")[0] in ("", *old):
            yield f"{key} is new and required"


def _keys(section, schema, lead):
    for name, node in section.get("properties", {}).items():
        forms = list(_forms(node, schema))
        types = (form.get("type", []) for form in forms)
        pin = {
            "types": sorted({kind for each in types for kind in ([each] if isinstance(each, str) else each)}),
            "required": name in section.get("required", ()),
        }
        for form in forms:
            pin |= {end: [form[word], is_open] for word, (end, is_open) in _ENDS.items() if word in form}
            if "enum" in form:
                pin["choices"] = [*pin.get("choices", ()), *form["enum"]]
            if "default" in form and "object" not in pin["types"]:  # A section's default is that of its keys.
                pin["default"] = form["default"]
        yield lead + name, pin
        for form in forms:
            yield from _keys(form, schema, f"{lead}{name}.")


def _forms(node, schema):
    yield node
    if "$ref" in node:
        yield from _forms(schema["$defs"][node["$ref"].rpartition("/")[2]], schema)
    for form in node.get("anyOf", ()):
        yield from _forms(form, schema)
