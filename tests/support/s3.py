"""A real S3 server on loopback (SeaweedFS), and a relay that can cut a transfer short."""

import json
import os
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from .programs import program

BUCKET = "models"
KEY, SECRET = "AKIATESTKEYID", "a-secret-that-no-log-may-hold"


def environment(endpoint):
    """Explicit keys and no other source of them, so that nothing asks a metadata service."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@dataclass
class S3:
    port: int
    client: object  # boto3's, to look at the store without our code

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    def sizes(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{prefix}/")
        return {item["Key"]: item["Size"] for page in pages for item in page.get("Contents", [])}

    def flip_a_bit(self, key):
        content = bytearray(self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read())
        content[len(content) // 2] ^= 1
        self.client.put_object(Bucket=BUCKET, Key=key, Body=bytes(content))


@contextmanager
def running_s3(folder):
    import boto3
    from botocore.config import Config

    weed = program("weed")
    identities = [
        {"name": "writer", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]},
        {"name": "reader", "credentials": [{"accessKey": "reader", "secretKey": SECRET}], "actions": ["Read", "List"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        *(
            weed,
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            f"-dir={folder}",
            f"-s3.config={folder}/s3.json",
        ),
        *("-s3.port.iceberg=0", "-master.telemetry=false", "-master.raftHashicorp", "-master.electionTimeout=1s"),
        *("-master.volumeSizeLimitMB=2048", "-volume.max=100", "-volume.minFreeSpace=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    server = S3(ports["s3.port"], None)
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    server.client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=server.endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=config,
    )
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            _await_listening(process, server.port, folder / "log")
            server.client.create_bucket(Bucket=BUCKET)
            server.client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 2**16)
            yield server
        finally:
            process.kill()


def _await_listening(process, port, log):
    import psutil

    deadline = time.monotonic() + 120
    while not any(c.laddr.port == port and c.status == "LISTEN" for c in psutil.Process(process.pid).net_connections()):
        assert process.poll() is None, log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


class _Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port, budget):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.budget = port, budget
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.stalled, self.ended = threading.Event(), threading.Event()

    def finish_request(self, request, _):
        with socket.create_connection(("127.0.0.1", self.port)) as store:
            threading.Thread(target=self._copy, args=(store, request), daemon=True).start()
            self._copy(request, store)

    def _copy(self, source, destination):
        with suppress(OSError):
            while block := source.recv(2**20):
                self.budget -= len(block)
                if self.budget < 0:
                    self.stalled.set()
                    self.ended.wait()
                    return
                destination.sendall(block)


@contextmanager
def stalling(server, after_bytes):
    """Another endpoint of the server, which falls silent once that many bytes have passed."""
    with _Relay(server.port, after_bytes) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.ended.set()
            relay.shutdown()
