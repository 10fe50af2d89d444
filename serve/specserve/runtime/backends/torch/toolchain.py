"""A C compiler for OpenAI's Triton, which builds its small launcher as it first runs.

PyTorch's `runtime` images had none until the end of 2025. The [torch] extra therefore brings Zig's.
"""

import atexit
import os
import platform
import shlex
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path


def provide_c_compiler() -> None:
    """Set CC, unless Triton will find a compiler by itself."""
    if os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"):
        return
    if (ziglang := find_spec("ziglang")) and ziglang.origin:
        folder = tempfile.mkdtemp(prefix="specserve-cc-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        zig = str(Path(ziglang.origin).with_name("zig"))
        # With a target, Zig uses its own C headers. Its runtime library is not needed, and is slow to build.
        command = [zig, "cc", "-target", f"{platform.machine()}-linux-gnu", "-rtlib=none", "-idirafter", "/usr/include"]
        script = Path(folder, "cc")  # Triton takes CC as one word, so this needs a script.
        script.write_text(f'#!/bin/sh\nZIG_GLOBAL_CACHE_DIR={shlex.quote(folder)} exec {shlex.join(command)} -w "$@"\n')
        script.chmod(0o700)
        os.environ["CC"] = str(script)
