"""Runs the `specserve` command, in this process or as a user would."""

import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import yaml
from click.testing import CliRunner

from specserve.cli.root import main

SPECSERVE = [sys.executable, "-m", "specserve"]
FREE_PORTS = ["--grpc-port", "0", "--http-port", "0", "--metrics-port", "0"]
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the default would load every root certificate


def cli(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], input=stdin)
    assert result.exit_code == status, result.output
    assert "Traceback" not in result.output
    return result


def write_recipe(folder, target, draft=None, **keys):
    """`target` and `draft` are a model's name or folder, or its whole section."""
    recipe = {"name": "tiny", "backend": "cpu", **keys}
    for role, model in (("target", target), ("draft", draft)):
        if model:
            recipe[role] = model if isinstance(model, dict) else {"model": str(model)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def build_repository(folder, target, draft=None, **keys):
    cli("build", write_recipe(folder, target, draft, **keys), "--out", folder / "repo", "--force")
    return folder / "repo"


def with_edited_runtime(repository, folder, file, old, new):
    """A copy of a repository, with one change to a file of its runtime. Serve it with `--no-checksums`.

    The manifest keeps the file's digest. With any other, `serve` would take the repository for an older one, and run
    the installed runtime instead of the edited one.
    """
    copy = shutil.copytree(repository, folder / "repo")
    path = copy / "tiny/1/_specserve_runtime" / file
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["files"][path.relative_to(copy).as_posix()]["size"] = path.stat().st_size
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy


@dataclass
class Serving:
    process: subprocess.Popen
    stderr_file: object
    ready_line: str = ""

    def address(self, protocol):
        return re.search(rf"{protocol} (\S+:\d+)", self.ready_line)[1]

    @property
    def url(self):
        return self.address("gRPC")

    @property
    def stderr(self):
        return os.pread(self.stderr_file.fileno(), 2**24, 0).decode()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def serving(*arguments, command=SPECSERVE, wait=True, verb=("serve", *FREE_PORTS), unload=False, **popen):
    """`specserve serve` on free loopback ports. With `unload`, no second signal cuts its ending short."""
    with tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            [*command, *verb, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            **popen,
        )
        server = Serving(process, stderr)
        try:
            if wait:
                server.ready_line = process.stdout.readline()
                assert server.ready_line.startswith("Ready: "), server.stderr
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            if wait and not unload:
                process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            process.stdout.close()
            print(server.stderr, file=sys.stderr)  # pytest shows it if the test failed


def gateway(*arguments, **popen):
    return serving(*arguments, verb=("gateway", "--port", "0"), **popen)


def http(address, route, body=None, headers=None, method=None, context=None):
    """The status and the text of one HTTP request. A body is JSON, unless it is bytes."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(
        f"{'https' if context else 'http'}://{address}/{route}", data, headers or {}, method=method
    )
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context or _NO_TLS)
    )
    try:
        response = opener.open(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()
