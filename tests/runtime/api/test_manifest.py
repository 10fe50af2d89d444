"""The manifest, and the settings that each backend keeps in it."""

import json
from pathlib import Path

import pytest

from specserve.runtime.api.manifest import EngineEntry, Manifest, RepositoryError
from specserve.runtime.backends.torch import TorchSettings

STORED = json.loads((Path(__file__).parent / "manifest-v1.json").read_text())


def read(folder, **changes):
    (folder / "manifest.json").write_text(json.dumps(STORED | changes))
    return Manifest.read(folder)


def test_a_version_1_manifest_still_opens_and_a_later_one_says_to_upgrade(tmp_path):
    manifest = read(tmp_path, a_key_of_a_later_release=1)
    assert (manifest.name, manifest.draft.path, manifest.end_ids) == ("smollm2", "smollm2/1/draft", [2])
    with pytest.raises(RepositoryError, match="Upgrade specserve"):
        read(tmp_path, version=99)


def test_a_value_of_the_wrong_type_is_named(tmp_path):
    with pytest.raises(RepositoryError, match=r"damaged \(target.max_seq_len: .*integer"):
        read(tmp_path, target=STORED["target"] | {"max_seq_len": "long"})


def test_a_backends_settings_are_read_as_its_own_class():
    def settings(**changes):
        stored = {"dtype": "auto", "device": "cpu", "gpus": None, "compile": False, "trust_remote_code": False}
        return EngineEntry("tiny", None, ".", "none", 9, 9, settings=stored | changes).settings_as(TorchSettings)

    assert settings() == TorchSettings("auto", "cpu", None, False, False)
    with pytest.raises(RepositoryError, match=r"settings of tiny .* \(device: "):
        settings(device="tpu")
