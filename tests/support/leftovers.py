"""What a running `specserve serve` has made, to see what is left of it afterwards."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from specserve.launch import cleanup


def shared_memory_of(processes):
    paths = {region.path for process in processes for region in process.memory_maps()}
    return [Path(path) for path in paths if path.startswith("/dev/shm/")]


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def named(server, name):
    """Triton 2.51 first runs a stub with no arguments, to see whether it can. That one is left out."""
    found = []
    for process in server.descendants():
        with suppress(psutil.Error):
            if process.name().startswith(name) and len(process.cmdline()) > 1:
                found.append(process)
    return found


def watchers_of(pid):
    """They are not its descendants, but each reads from one of its pipes."""
    pipes, found = set(), []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            pipes.add(os.readlink(descriptor))
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if cleanup.__file__ in process.cmdline() and os.readlink(f"/proc/{process.pid}/fd/0") in pipes:
                found.append(process)
    return found


class Footprint:
    def __init__(self, server):
        self.watchers = watchers_of(server.process.pid)
        self.processes = [*server.descendants(), *self.watchers]
        regions = shared_memory_of(named(server, "tritonserver"))
        assert regions
        self.paths = [*regions, Path(named(server, "tritonserver")[0].cwd()).parent]

    def left(self):
        return [*filter(is_running, self.processes), *filter(Path.exists, self.paths)]
