"""A stand-in for how current Triton keeps its stubs, which the embedded Triton 2.51 cannot show.

It follows `stub_launcher.cc` and `python_be.cc` of python_backend r26.07. A first stub completes the model's
configuration, and is ended and reaped. The instance's stub stays. The ports open once it has loaded, and each ready
check reaps it if it has died, and then answers 400.
"""

import argparse
import http.server
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--http-address")
parser.add_argument("--http-port", type=int)
parser.add_argument("--metrics-port", type=int)
options, _ = parser.parse_known_args()
control = Path(os.environ["STANDIN_CONTROL"])
program = control / "triton_python_backend_stub"
program.symlink_to(shutil.which("sh"))


def start_stub():
    return subprocess.Popen([program, "-c", "read line"], stdin=subprocess.PIPE)


class Ready(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if stub.poll() is None else 400)
        self.end_headers()


stub = start_stub()
(control / "completing").touch()
while not (control / "completed").exists():
    time.sleep(0.01)
stub.communicate()
stub = start_stub()
if (control / "reaped early").exists():  # as by another program's ready check, just as the ports open
    stub.communicate()
server = http.server.HTTPServer((options.http_address, options.http_port), Ready)
with socket.create_server(("127.0.0.1", options.metrics_port)):
    server.serve_forever()
