"""The requests that go to Google Cloud Storage and to Azure, with each cloud's own kinds of credentials.

Both put, get and describe an object with PUT, GET and HEAD on its path, which is all that the stand-in does.
"""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specserve.launch.integrity import record_files
from support.commands import cli

SECRET = "bm8tbG9nLW1heS1ob2xk"


class Objects(BaseHTTPRequestHandler):
    def do_POST(self):
        """Google's security token service, which trades a CI job's identity for an access token."""
        assert b"subject_token=the-jobs-identity" in self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(200, json.dumps({"access_token": SECRET, "token_type": "Bearer", "expires_in": 3600}).encode())

    def do_GET(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.wanted not in f"{self.headers['Authorization']} {query}":
            self.reply(403, f"<Error><Code>AuthenticationFailed</Code><Detail>{query}</Detail></Error>".encode())
        elif self.command == "PUT":
            self.server.objects[path] = body
            self.reply(200)
        else:
            self.reply(200 if path in self.server.objects else 404, self.server.objects.get(path, b""))

    do_HEAD = do_PUT = do_GET

    def reply(self, status, body=b""):
        self.send_response(status)
        for name, value in (("Content-Length", len(body)), ("ETag", '"1"'), ("Last-Modified", self.date_time_string())):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class Cloud(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def cloud(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Cloud(("127.0.0.1", 0), Objects) as server:
        server.objects, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def assert_round_trip_and_discreet_refusal(cloud, url, repository, out):
    cli("pull", cli("push", repository, url).stdout.strip(), "--out", out)
    assert record_files(out).items() >= json.loads((repository / "manifest.json").read_text())["files"].items()
    cloud.wanted = "another credential"
    error = cli("pull", url, "--out", out, status=1).stderr
    assert f"Cannot read from {url}" in error
    assert SECRET not in error


def test_google_takes_application_default_credentials(cloud, tiny_repository, tmp_path, monkeypatch):
    (tmp_path / "identity").write_text("the-jobs-identity")
    federation = {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{cloud.url}/v1/token",
        "credential_source": {"file": str(tmp_path / "identity")},
    }
    (tmp_path / "credentials.json").write_text(json.dumps(federation))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "project")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", cloud.url)
    cloud.wanted = f"Bearer {SECRET}"
    assert_round_trip_and_discreet_refusal(cloud, "gs://models/chat", tiny_repository, tmp_path / "out")


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_googles_emulator_needs_no_credentials(scheme, cloud, tiny_repository, tmp_path, monkeypatch):
    monkeypatch.setattr("google.auth.default", lambda **_: pytest.fail("Credentials were looked for."))
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", cloud.url.replace("http://", scheme))
    cloud.wanted = ""
    assert_round_trip_and_discreet_refusal(cloud, "gs://models/chat", tiny_repository, tmp_path / "out")


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"CONNECTION_STRING": f"AccountName=team;AccountKey={SECRET};BlobEndpoint=URL"}, "SharedKey team:"),
        ({"ACCOUNT": "team", "SAS_TOKEN": f"sv=2024-11-04&sig={SECRET}", "SERVICE_ENDPOINT": "URL"}, f"sig={SECRET}"),
        # This is the form in which Azure's portal gives a signature. It names no account.
        (
            {"CONNECTION_STRING": f"BlobEndpoint=URL/;SharedAccessSignature=sv=2024-11-04&sig={SECRET}", "KEY": "b2xk"},
            f"sig={SECRET}",
        ),
    ],
)
def test_azure_takes_the_variables_of_its_cli(variables, wanted, cloud, tiny_repository, tmp_path, monkeypatch):
    assert "no storage account is named" in cli("push", tiny_repository, "az://models/chat", status=1).stderr
    for name, value in variables.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value.replace("URL", cloud.url))
    cloud.wanted = wanted
    assert_round_trip_and_discreet_refusal(cloud, "az://models/chat", tiny_repository, tmp_path / "out")
    assert "/models/chat/v1/latest" in cloud.objects
