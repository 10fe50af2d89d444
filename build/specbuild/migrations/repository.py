from pathlib import Path

from specserve.runtime.api.manifest import Manifest


def upgrade_snapshot(snapshot: Path, manifest: Manifest) -> None:
    pass
