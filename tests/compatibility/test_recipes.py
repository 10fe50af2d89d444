"""The release's recipes are read as they were."""

import json

import jsonschema
import pytest
import yaml

from compatibility.pins.recipe_keys import describe_keys, differences
from compatibility.release import RECORDED_IN, recorded
from specbuild.recipe import load_recipe
from support.commands import cli

VALUES = recorded("recipes")


def flat(values, lead=""):
    for key, value in values.items():
        yield from flat(value, f"{lead}{key}.") if isinstance(value, dict) else [(lead + key, value)]


@pytest.mark.parametrize("name", VALUES)
def test_a_recipe_has_the_same_values(stored, name):
    text = load_recipe(stored / "recipes" / name).model_dump_json().replace(str(stored), RECORDED_IN)
    then, now = dict(flat(VALUES[name])), dict(flat(json.loads(text)))
    assert {key: now.get(key, "gone") for key in then} == then


def test_the_recipes_set_every_key_that_has_a_choice_of_value():
    """Otherwise a key could be ignored without a test's noticing. Both models' sections have the same keys."""
    keys = {key.replace("draft.", "target."): pin for key, pin in recorded("recipe-keys").items()}
    given = [(key.replace("draft.", "target."), value) for each in VALUES.values() for key, value in flat(each)]
    changed = {key for key, value in given if value != keys[key].get("default")}
    assert set(keys) - changed == {"version", "target", "draft", "speculation", "limits"}


def test_the_schema_keeps_its_keys_types_defaults_and_choices():
    assert list(differences(recorded("recipe-keys"), describe_keys())) == []


def test_an_editor_with_todays_schema_finds_no_fault_in_them(stored):
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema").stdout))
    plain = [name for name in VALUES if name != "loose-spellings.yaml"]  # It has tabs, which YAML forbids.
    recipes = {name: yaml.safe_load((stored / "recipes" / name).read_text()) for name in plain}
    assert [(name, fault.message) for name in plain for fault in validator.iter_errors(recipes[name])] == []
