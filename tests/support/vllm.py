"""Runs the real vLLM on a CPU. `scripts/test --full` installs it in an environment of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from .commands import build_repository, serving

TESTS = Path(__file__).parents[1]
PYTHON = os.environ.get("SPECSERVE_VLLM_PYTHON") or str(TESTS.parent / ".venv-vllm/bin/python")
needs_vllm = [
    pytest.mark.full,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not Path(PYTHON).exists(), reason="scripts/test --full installs vLLM"),
]
# A CPU has no CUDA graphs, and vLLM would otherwise take most of the machine's memory for its KV cache.
ON_CPU = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}, "kv_cache_memory_bytes": 128 << 20}


def environment(**more):
    return os.environ | {
        "SPECSERVE_VLLM_PYTHON": PYTHON,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS / "vllm_plugin"), os.environ.get("PYTHONPATH")])),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CACHE_ROOT": str(Path(PYTHON).parents[1] / "cache"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "CUDA_VISIBLE_DEVICES": "",  # If it is not set at all, vLLM turns its Triton-language kernels off.
        "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": "1",
        **more,
    }


def run_in_vllm(script, data=None, timeout=800):
    """Run a file with vLLM's Python. It gets `data` as JSON on its input, and its last line of output is JSON too."""
    quiet = environment(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    quiet |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    done = subprocess.run(
        [PYTHON, str(script)], input=json.dumps(data), env=quiet, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stderr[-8000:]
    return json.loads(done.stdout.splitlines()[-1])


def build_for_vllm(folder, target, draft=None, engine_args=None, **keys):
    """A repository named `tiny` that computes in float32, and so can be compared with transformers."""
    target = {"dtype": "float32", **(target if isinstance(target, dict) else {"model": str(target)})}
    keys["limits"] = {"max_seq_len": 256, "max_batch_size": 4, "max_num_tokens": 256, **keys.get("limits", {})}
    return build_repository(folder, target, draft, backend="vllm", engine_args=ON_CPU | (engine_args or {}), **keys)


@contextmanager
def serving_vllm(repository, *arguments, **more):
    """`specserve serve` on real Triton, with the real vLLM behind it."""
    with serving(repository, *arguments, env=environment(), **more) as server:
        yield server


def idle_environment(step_us):
    """For a server whose vLLM is a stub that does no work, and so can outrun us."""
    paths = os.pathsep.join(filter(None, [str(TESTS / "standins/idle_vllm"), os.environ.get("PYTHONPATH")]))
    return environment(PYTHONPATH=paths, SPECSERVE_VLLM_PYTHON=sys.executable, STANDIN_STEP_US=str(step_us))


def engine_process(server):
    """The process in which `serve` runs vLLM's scheduler."""
    [process] = [each for each in server.descendants() if "vllm.host import" in " ".join(each.cmdline())]
    return process


def listening_addresses(server):
    connections = [each for process in server.descendants() for each in process.net_connections("tcp")]
    return {each.laddr.ip.removeprefix("::ffff:") for each in connections if each.status == "LISTEN"}
