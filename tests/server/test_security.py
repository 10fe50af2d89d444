"""The shared secret, TLS, and the routes that are closed."""

import asyncio
import json
import os
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from specserve import AccessDenied, AsyncClient, Client, InvalidRequest, Tls, Unavailable
from specserve.launch.cleanup import shm_prefix
from specserve.launch.endpoints import Endpoints, LaunchError
from specserve.launch.security import Security
from specserve.launch.server import Server
from support.certificates import issue
from support.commands import FREE_PORTS, build_repository, cli, http, serving, write_recipe
from support.leftovers import named, shared_memory_of, watchers_of
from support.machines import GpuMachine, write_script
from support.metrics import eventually
from support.network import Names

SECRET = "s3cret:with=odd,signs"
WITHOUT_HTTP = ("serve", "--grpc-port", "0", "--metrics-port", "0")
CLOSED = [
    ("v2/logging", {"log_verbose_level": 1}),
    ("v2/trace/setting", {"trace_level": ["TIMESTAMPS"]}),
    ("v2/models/tiny/trace/setting", {"trace_level": ["TIMESTAMPS"]}),
    ("v2/systemsharedmemory/status", None),
    ("v2/repository/models/tiny/unload", {}),
    ("v2/repository/models/tiny/load", {}),
]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny_target, tiny_draft):
    """On tensorrt, whose engines are models of their own."""
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "secret.txt").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n")
    with GpuMachine(folder / "machine").active():
        repository = build_repository(folder, tiny_target, tiny_draft, backend="tensorrt")
        with serving(repository, "--secret-file", folder / "secret.txt", "--openai-port", 0, umask=0) as server:
            yield server


def test_the_secret_admits_a_client(guarded, monkeypatch):
    async def ask():
        async with AsyncClient(guarded.url, secret=SECRET) as client:
            return await client.generate("Hi", max_tokens=5)

    monkeypatch.setenv("SPECSERVE_SECRET", SECRET)
    with Client(guarded.url) as client:
        assert client.generate("Hi", max_tokens=5).token_ids == asyncio.run(ask()).token_ids
    cli("health", "--url", f"http://{guarded.address('HTTP')}")
    body = {"prompt": "Hi", "max_tokens": 2}
    assert http(guarded.address("OpenAI"), "v1/completions", body, {"Authorization": f"Bearer {SECRET}"})[0] == 200
    assert SECRET not in guarded.stderr + guarded.ready_line


@pytest.mark.parametrize("secret", [None, "wrong"])
@pytest.mark.parametrize("model", ["tiny", "tiny_target", "tiny_draft"])
def test_no_route_generates_without_it(guarded, secret, model):
    for name in (model, None):
        with Client(guarded.url, name, secret=secret) as client, pytest.raises(AccessDenied):
            client.generate("Hi")
    headers = {"specserve-secret": secret, "Authorization": f"Bearer {secret}"} if secret else {}
    for route in ("generate", "generate_stream", "infer", "versions/1/generate"):
        assert http(guarded.address("HTTP"), f"v2/models/{model}/{route}", {"text_input": "Hi"}, headers)[0] == 403
    assert http(guarded.address("OpenAI"), "v1/completions", {"prompt": "Hi"}, headers)[0] == 401
    with (
        grpc.insecure_channel(guarded.url, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError, match="restricted"),
    ):
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
            service_pb2.ModelInferRequest(model_name=model), timeout=30
        )


def test_a_refusal_that_comes_while_the_request_is_being_sent_is_still_a_refusal(guarded):
    async def ask():
        async with AsyncClient(guarded.url, "tiny", secret="wrong") as client:
            for _ in range(10):
                with pytest.raises(AccessDenied):
                    await client.generate("Hi " * 3_000_000)

    asyncio.run(ask())


def test_no_process_shows_a_secret_in_its_arguments(guarded):
    processes = [psutil.Process(guarded.process.pid), *guarded.descendants(), *watchers_of(guarded.process.pid)]
    assert named(guarded, "tritonserver")
    shown = " ".join(word for process in processes for word in process.cmdline())
    assert "--grpc-restricted-protocol" in shown
    assert SECRET not in shown
    assert "specserve-closed" not in shown


def test_only_the_owner_can_read_what_the_server_writes(guarded):
    regions = shared_memory_of(guarded.descendants())
    assert len(regions) == 3  # the public model's, and those of the engines' stand-ins
    scratch = Path(named(guarded, "tritonserver")[0].cwd()).parent
    assert [path for path in [*regions, scratch, scratch / "busy"] if path.stat().st_mode & 0o077] == []


def test_a_region_is_never_readable_by_others_even_for_a_moment(tiny_repository):
    modes = set()
    with Server(tiny_repository, Endpoints(grpc_port=0, http_port=0, metrics_port=0)) as server:

        def note_modes():
            for region in Path("/dev/shm").glob(f"{shm_prefix(server._control)}*"):
                with suppress(FileNotFoundError):
                    modes.add(region.stat().st_mode & 0o777)

        assert server.wait_until_ready(give_up=note_modes)
        assert "Umask:\t0077" in Path(f"/proc/{server.process.pid}/status").read_text()
    assert modes == {0o600}


def test_triton_does_not_start_without_the_library_that_brings_its_secrets(tiny_repository, monkeypatch):
    monkeypatch.setattr("specserve.launch.security._compiled", lambda _: b"no library")
    server = Server(tiny_repository, Endpoints(grpc_port=0, metrics_port=0), security=Security(SECRET))
    with server, pytest.raises(LaunchError, match="option format is"):
        server.wait_until_ready()


def test_zig_compiles_that_library_where_the_systems_compilers_cannot(tiny_repository, tmp_path, monkeypatch):
    for name in ("gcc", "clang"):
        write_script(tmp_path / name, "exit 1")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with Server(tiny_repository, Endpoints(grpc_port=0, metrics_port=0), security=Security(SECRET)) as server:
        assert server.wait_until_ready()
        with Client(server.endpoints.url("grpc"), secret=SECRET) as client:
            assert client.generate("Hi", max_tokens=2).token_ids
    monkeypatch.setattr("specserve.launch.security.find_spec", lambda _: None)
    monkeypatch.setenv("PATH", "")
    assert "needs a C compiler" in cli("serve", tiny_repository, *FREE_PORTS, status=1).stderr


def test_a_large_upload_or_idle_callers_at_the_metrics_port_harm_nothing(guarded):
    address = guarded.address("metrics")
    with suppress(OSError):  # It is refused before it has all been sent.
        http(address, "metrics", b"a" * 40 * 2**20, {"content-type": "application/x-www-form-urlencoded"})
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address.split(":"), 5)) for _ in range(40)]
        status, text = http(address, "metrics")
        assert (status, "nv_inference_count" in text) == (200, True)
        assert idle[0].recv(1) == b""
    with Client(guarded.url, secret=SECRET, retries=0) as client:
        assert client.generate("Hi", max_tokens=2).token_ids


@pytest.mark.parametrize("guard", ["secret", "mutual TLS"])
def test_a_guarded_server_has_no_http_port_and_still_notices_its_tritons_end(tiny_repository, tmp_path, guard):
    ours = issue(tmp_path, "llm.test", authority := issue(tmp_path, "authority"))
    flags = ["--tls-cert", ours.cert, "--tls-key", ours.key, "--tls-client-ca", authority.cert] * (guard != "secret")
    environment = os.environ | ({"SPECSERVE_SECRET": SECRET} if guard == "secret" else {})
    with serving(tiny_repository, *flags, "--verbose", verb=WITHOUT_HTTP, env=environment) as server:
        assert "HTTP" not in server.ready_line
        (triton,) = named(server, "tritonserver")
        assert sum(each.status == psutil.CONN_LISTEN for each in triton.net_connections()) == 2
        Path(f"/proc/{triton.pid}/fd/1").write_text("Signal (15) received.\n")  # as if a library printed a prompt
        eventually(lambda: "Signal (15)" in server.stderr)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.5)
        named(server, "triton_python")[0].suspend()  # Triton cannot unload it, and so does not exit by itself.
        triton.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 1
        assert "Triton was stopped by SIGTERM" in server.stderr
        assert "Timeout 0" not in server.stderr
        assert SECRET not in server.stderr


def test_control_routes_are_closed_with_the_secret_and_with_none(guarded, tiny_repository):
    with serving(tiny_repository) as unguarded:
        for server in (guarded, unguarded):
            for route, body in CLOSED:
                status, text = http(server.address("HTTP"), route, body, {"specserve-secret": SECRET})
                assert status >= 400
                assert "restricted" in text or "not allowed" in text
            with (
                grpc.insecure_channel(server.url, [("grpc.enable_http_proxy", 0)]) as channel,
                pytest.raises(grpc.RpcError, match="restricted"),
            ):
                service_pb2_grpc.GRPCInferenceServiceStub(channel).LogSettings(
                    service_pb2.LogSettingsRequest(), timeout=30
                )


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tiny_repository, tmp_path, mutual):
    authority, other = issue(tmp_path, "authority"), issue(tmp_path, "other")
    ours, caller, stranger = (
        issue(tmp_path, "llm.test", authority),
        issue(tmp_path, "app", authority),
        issue(tmp_path, "stranger", other),
    )
    flags = [
        "--tls-cert",
        ours.cert.name,
        "--tls-key",
        ours.key.name,
        *["--tls-client-ca", authority.cert.name] * mutual,
    ]
    with serving(tiny_repository, *flags, "--openai-port", 0, cwd=tmp_path) as server:

        def works(tls):
            with Client(server.url, tls=tls, retries=0) as client:
                try:
                    return bool(client.generate("Hi", max_tokens=2).token_ids)
                except Unavailable:
                    return False

        assert works(Tls(authority.cert, caller.cert, caller.key, "llm.test"))
        assert works(Tls(authority.cert, server_name="llm.test")) != mutual
        assert works(Tls(authority.cert, stranger.cert, stranger.key, "llm.test")) != mutual
        assert not works(Tls(other.cert, caller.cert, caller.key, "llm.test"))
        assert not works(Tls(authority.cert, caller.cert, caller.key, "another.test"))
        assert not works(False)
        identity = ["--tls-client-cert", caller.cert, "--tls-client-key", caller.key, "--tls-server-name", "llm.test"]
        cli("health", "--url", server.url, "--tls-ca", authority.cert, *identity)

        context = ssl.create_default_context(cafile=authority.cert)
        context.check_hostname, body = False, {"prompt": "Hi", "max_tokens": 2}
        if mutual:
            with pytest.raises(OSError):  # noqa: PT011
                http(server.address("OpenAI"), "v1/completions", body, context=context)
            context.load_cert_chain(caller.cert, caller.key)
        assert json.loads(http(server.address("OpenAI"), "v1/completions", body, context=context)[1])["choices"]


@pytest.fixture
def dry_run(tiny_repository, tmp_path, monkeypatch):
    """Nothing listens. SECRET, KEY, TLS and MUTUAL stand for their flags."""
    ours = issue(tmp_path, "llm.test", authority := issue(tmp_path, "authority"))
    (tmp_path / "secret").write_text(SECRET)
    Names(monkeypatch).update({"outside.test": ["192.0.2.1"], "both.test": ["127.0.0.1", "192.0.2.1"]})
    tls = ["--tls-cert", ours.cert, "--tls-key", ours.key]
    words = {
        "SECRET": ["--secret-file", tmp_path / "secret"],
        "KEY": ["--api-key-file", tmp_path / "secret"],
        "TLS": tls,
        "MUTUAL": [*tls, "--tls-client-ca", authority.cert],
    }

    def run(flags, status=0, command=("serve", tiny_repository, "--dry-run")):
        return cli(*command, *(part for word in flags.split() for part in words.get(word, [word])), status=status)

    return run


BEYOND = [f"--host {host}" for host in ("0.0.0.0", "0", "::", "[::]", "192.0.2.1", "outside.test", "both.test")]


@pytest.mark.parametrize(
    "flags",
    [
        *BEYOND,
        "--host 0.0.0.0 TLS",
        "--host 0.0.0.0 --openai-port 0 KEY",  # The key does not guard gRPC.
        "--http-host 0.0.0.0",
        "--http-host :: MUTUAL",
        "--openai-port 0 --cors-origin *",
        "--openai-port 0 --cors-origin * MUTUAL",
    ],
)
def test_a_server_that_anyone_could_use_needs_a_secret_or_allow_anonymous(dry_run, flags):
    refusal = dry_run(flags, status=1)
    assert "--allow-anonymous" in refusal.stderr
    assert not refusal.stdout
    assert "tritonserver" in dry_run(f"{flags} --allow-anonymous").stdout
    assert "specserve-secret=" in dry_run(f"{flags} SECRET").stdout


@pytest.mark.parametrize(
    ("flags", "http"),
    [
        ("--host localhost", "127.0.0.1 --http-port=8000"),
        ("--host ::1", "127.0.0.1 --http-port=8000"),
        ("--host 0.0.0.0 --allow-anonymous", "127.0.0.1 --http-port=8000"),
        ("--host 0.0.0.0 SECRET", None),
        ("--host 0.0.0.0 MUTUAL", None),
        ("--host 0.0.0.0 SECRET --http-port 9000", "127.0.0.1 --http-port=9000"),
        ("SECRET --http-host 0.0.0.0", "0.0.0.0 --http-port=8000"),
    ],
)
def test_http_never_follows_the_host_and_is_off_on_a_guarded_server_unless_asked_for(dry_run, flags, http):
    command = dry_run(flags).stdout
    assert (f"--http-address={http} " if http else "--allow-http=false") in command
    assert "--metrics-address=127.0.0.1" in command


def test_the_refusal_comes_before_the_build_and_from_python_too(tmp_path, tiny_repository, tiny_target, monkeypatch):
    monkeypatch.setattr("specbuild.commands.serve.start_build", lambda _: pytest.fail("The build began."))
    monkeypatch.setattr(Endpoints, "reserved", lambda _: pytest.fail("A port was taken."))
    assert "anyone" in cli("serve", write_recipe(tmp_path, tiny_target), "--host", "0.0.0.0", status=1).stderr
    assert "not a known name" in cli("serve", tiny_repository, "--host", "", "--dry-run", status=1).stderr
    for endpoints in (Endpoints("0.0.0.0"), Endpoints(http_host="::")):
        with pytest.raises(LaunchError, match="anyone"):
            Server(tiny_repository, endpoints)


@pytest.mark.parametrize("flags", [*BEYOND, "--host 0.0.0.0 TLS", "--cors-origin *"])
def test_a_gateway_that_anyone_could_use_needs_a_key_or_allow_anonymous(dry_run, monkeypatch, flags):
    def listen(*_):
        raise LaunchError("It would listen.")

    monkeypatch.setattr("specserve.launch.endpoints.listen", listen)
    assert "--allow-anonymous" in dry_run(flags, 1, ["gateway"]).stderr
    for guard in ("KEY", "SECRET", "--allow-anonymous", *["MUTUAL"] * ("cors" not in flags)):
        assert "It would listen" in dry_run(f"{flags} {guard}", 1, ["gateway"]).stderr


def test_a_dry_run_takes_the_secret_from_the_shell_and_has_none_of_its_own(dry_run, tmp_path, monkeypatch):
    write_script(tmp_path / "bin/tritonserver", 'printf "%s\\n" "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    command = dry_run("SECRET").stdout
    assert SECRET not in command
    assert subprocess.run(["sh", "-c", command], capture_output=True).returncode
    monkeypatch.setenv("SPECSERVE_SECRET", "a'$b\"*")
    assert ":specserve-secret=a'$b\"*\n" in subprocess.check_output(["sh", "-c", command], text=True)


def test_unusable_secrets_and_certificates_are_refused(tiny_repository, tmp_path):
    first, second, serve = issue(tmp_path, "first"), issue(tmp_path, "second"), ["serve", tiny_repository, *FREE_PORTS]
    assert (
        "not a PEM certificate and its key"
        in cli(*serve, "--tls-cert", first.cert, "--tls-key", second.key, status=1).stderr
    )
    assert "needs both" in cli(*serve, "--tls-cert", first.cert, status=1).stderr
    (tmp_path / "empty").write_text("\n")
    assert "printable ASCII" in cli(*serve, "--secret-file", tmp_path / "empty", status=2).stderr
    with serving(tiny_repository, wait=False, env={**os.environ, "SPECSERVE_SECRET": ""}) as server:
        assert server.process.wait(60) == 2
    with pytest.raises(InvalidRequest, match="Cannot read"):
        Client(tls=Tls(tmp_path / "absent.pem"))
