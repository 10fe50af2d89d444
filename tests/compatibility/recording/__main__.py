"""Writes a release's folder: `PYTHONPATH=tests python -m compatibility.recording VERSION`.

It needs the git history, and for 0.1.0 the onnxruntime package. Run it to pin more of the release. It never reads
today's packages, so it cannot make a failing test pass.
"""

import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from compatibility.release import COMMITS, FIRST, RECORDED_IN, SECOND, archive_of, environment_of, folder_of

TESTS = Path(__file__).parents[2]
PROGRAMS = {FIRST: "compatibility.recording.first", SECOND: "compatibility.recording.second"}
KEPT = (
    "models",
    "recipes",
    "repositories",
    "engines",
    "cache",
    "pushed",
    "remote",
    "source/build",
    "source/model_repo",
    "source/serve",
    "source/tests/standins",
)


def git(*arguments):
    return subprocess.check_output(["git", "-C", TESTS.parent, *arguments])


def without_paths(data, work):
    """Reports, logs and the labels of cache entries name folders. Nothing that has a checksum does."""
    for folder, name in ((work, RECORDED_IN), (sys.prefix, "/environment"), (sys.base_prefix, "/python")):
        data = data.replace(str(folder).encode(), name.encode())
    for folder in (TESTS.parent, Path.home(), tempfile.gettempdir()):
        assert f"{folder}/".encode() not in data, f"A fixture names {folder}."
    return data


def pack(work, version):
    made = int(git("show", "--no-patch", "--format=%ct", COMMITS[version]))
    with tarfile.open(archive_of(version), "w:xz", preset=9) as archive:
        for path in sorted(path for name in KEPT for path in (work / name).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                data, member = without_paths(path.read_bytes(), work), tarfile.TarInfo(str(path.relative_to(work)))
                member.size, member.mtime = len(data), made
                archive.addfile(member, io.BytesIO(data))


def main(version):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        with tarfile.open(fileobj=io.BytesIO(git("archive", COMMITS[version]))) as archive:
            archive.extractall(work / "source", filter="data")
        shutil.rmtree(work / "source/tests/compatibility", ignore_errors=True)  # It would hide this package.
        # The release's own tests/support comes first, since its stand-ins are those that it can run on.
        variables = environment_of(work / "source", work / "source/tests", TESTS)
        variables["SPECSERVE_CACHE"] = str(work / "cache")
        subprocess.run([sys.executable, "-m", PROGRAMS[version]], cwd=work, env=variables, check=True)
        shutil.rmtree(folder_of(version), ignore_errors=True)
        for path in (work / "pins").rglob("*.json"):
            copy = folder_of(version) / path.relative_to(work / "pins")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(without_paths(path.read_bytes(), work))
        pack(work, version)


if __name__ == "__main__":
    main(*sys.argv[1:])
