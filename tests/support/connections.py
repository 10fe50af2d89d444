"""HTTP requests whose answers a test reads late, or never."""

import json
import socket
from http.client import HTTPConnection


def posted(address, route, body, receive_buffer=None):
    """A connection on which a request has been sent."""
    connection = HTTPConnection(address, timeout=60)
    connection.sock = socket.socket()
    connection.sock.settimeout(60)
    if receive_buffer:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.sock.connect((connection.host, connection.port))
    connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
    return connection
