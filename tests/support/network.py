"""Stand-ins for a resolver and for a proxy, so that servers on loopback addresses can be behind a name."""

import math
import selectors
import socket
import socketserver
import threading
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
            passed = 0
            while True:
                for end, _ in ends.select():
                    passed += len(data := end.fileobj.recv(2**16))
                    if not data or passed > self.server.breaks_after:
                        return
                    end.data.sendall(data)


@contextmanager
def relay(url, path=None, breaks_after=math.inf):
    """An HTTP proxy that leads to `url` whatever it is `asked` for, or with `path`, a Unix socket that leads there.

    It closes each connection that has carried `breaks_after` bytes.
    """
    kind = socketserver.ThreadingUnixStreamServer if path else socketserver.ThreadingTCPServer
    with kind(path or ("127.0.0.1", 0), _Relay) as server:
        host, port = url.split(":")
        server.behind, server.asked, server.daemon_threads = (host, int(port)), [], True
        server.breaks_after = breaks_after
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
