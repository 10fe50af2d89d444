"""Stand-ins for a resolver and for a proxy, so that servers on loopback addresses can be behind a name."""

import math
import selectors
import socket
import socketserver
import threading
from collections import Counter
from contextlib import contextmanager, suppress

PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy")


class Names(dict):
    """Maps each name under .test to its addresses. Lookups wait while `answering` is clear."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.answering, self.failures, self._real = threading.Event(), 0, socket.getaddrinfo
        self.answering.set()
        monkeypatch.setattr(socket, "getaddrinfo", self._look_up)
        for variable in PROXY_VARIABLES:
            monkeypatch.delenv(variable, raising=False)

    def _look_up(self, host, *arguments, **keywords):
        if not str(host).endswith(".test"):
            return self._real(host, *arguments, **keywords)
        self.answering.wait(60)
        if not (addresses := self.get(host)):
            self.failures += 1
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [found for address in addresses for found in self._real(address, *arguments, **keywords)]


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        if self.server.address_family == socket.AF_INET:
            head = b""
            while not head.endswith(b"\r\n\r\n") and (byte := self.request.recv(1)):
                head += byte
            self.server.asked.append(head.split()[1].decode())
            self.request.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
        with (
            socket.create_connection(self.server.behind) as behind,
            selectors.DefaultSelector() as ends,
            suppress(ConnectionError),
        ):
            ends.register(self.request, selectors.EVENT_READ, behind)
            ends.register(behind, selectors.EVENT_READ, self.request)
            passed, carried = 0, {self.request: bytearray(), behind: bytearray()}
            self.server.connections.append(tuple(carried.values()))
            while True:
                for end, _ in ends.select():
                    passed += len(data := end.fileobj.recv(2**16))
                    if not data or passed > self.server.breaks_after:
                        return
                    carried[end.fileobj] += data
                    end.data.sendall(data)


@contextmanager
def relay(url, path=None, breaks_after=math.inf):
    """An HTTP proxy that leads to `url` whatever it is `asked` for, or with `path`, a Unix socket that leads there.

    It closes each connection that has carried `breaks_after` bytes. Its `connections` have the bytes that went to the
    server, and those that came back.
    """
    kind = socketserver.ThreadingUnixStreamServer if path else socketserver.ThreadingTCPServer
    with kind(path or ("127.0.0.1", 0), _Relay) as server:
        host, port = url.split(":")
        server.behind, server.asked, server.daemon_threads = (host, int(port)), [], True
        server.breaks_after, server.connections = breaks_after, []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _frames(data):
    """The type, the flags, the stream and the payload of each whole HTTP/2 frame."""
    data = bytes(data).removeprefix(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    while len(data) >= (end := 9 + int.from_bytes(data[:3], "big")):
        yield data[3], data[4], int.from_bytes(data[5:9], "big"), data[9:end]
        data = data[end:]


def stream_endings(relayed):
    """How each stream with a request that can be stopped has ended: reset, dropped, finished or stopped."""
    data, headers, reset, end_stream, endings = 0, 1, 3, 1, []
    for sent, received in relayed.connections:
        frames = list(_frames(sent))
        ended = {stream for kind, flags, stream, _ in _frames(received) if kind == headers and flags & end_stream}
        ids = Counter()
        for kind, _, stream, payload in frames:
            ids[stream] += payload.count(b"specserve-request-") if kind == data else 0
        for stream, count in (+ids).items():
            if any(kind == reset and other == stream for kind, _, other, _ in frames):
                endings.append("reset")
            else:
                endings.append("dropped" if stream not in ended else "stopped" if count == 2 else "finished")
    return endings
