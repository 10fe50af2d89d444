"""The reports that need no server keep their keys, types, format and version."""

import shutil

import pytest

from compatibility.checks import assert_same_form
from compatibility.pins.reports import WITHOUT_SERVER, report
from compatibility.release import COMMITS


@pytest.mark.parametrize("name", WITHOUT_SERVER)
@pytest.mark.parametrize("version", COMMITS)
def test_a_report_keeps_its_form(releases, cache_folder, tmp_path, version, name):
    stored = releases[version]
    shutil.copytree(stored / "cache", cache_folder)
    places = {"RECIPE": stored / "recipes/cpu.yaml", "ENGINES": stored / "engines/cpu", "OUT": tmp_path / "out"}
    assert_same_form(name, report(WITHOUT_SERVER[name], **places), version)
