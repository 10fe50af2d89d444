"""The C on each instruction set, under an emulator and under the sanitizers. `driver.c` makes the checks."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from specserve.runtime.backends.cpu.compiler import SOURCES, host_target, run_compiler

pytestmark = pytest.mark.slow

DRIVER = Path(__file__).with_name("driver.c")
FILES = [*sorted(SOURCES.glob("*.c")), DRIVER]
STANDIN = Path(__file__).parents[3] / "standins/avx512_on_avx2.c"
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def compiled(folder, files=FILES, target=None):
    run_compiler(["-I", SOURCES, *files, "-o", folder / "driver"], target or host_target())
    return folder / "driver"


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return np.array(done.stdout.split())


def assert_agrees(logits, expected, instruction_set):
    """Only the portable kernels on x86-64 round differently, because they have no fused multiply-add."""
    assert np.isfinite(logits.astype(float)).all()
    assert len(set(logits)) > len(logits) * 0.9
    if instruction_set == "portable":
        assert np.abs(logits.astype(float) - expected.astype(float)).mean() < 0.01 * expected.astype(float).std()
    else:
        assert np.array_equal(logits, expected)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("native"))


@pytest.fixture(scope="module")
def expected(driver):
    """From the fastest kernels here, which test_engine.py compares with transformers."""
    return output(driver, output(driver)[0])


@pytest.mark.parametrize("name", ["avx512-vnni", "avx2", "neon-dotprod", "portable"])
def test_each_instruction_set_of_this_processor(driver, expected, name):
    if name not in output(driver):
        pytest.skip(f"this processor lacks {name}")
    assert_agrees(output(driver, name), expected, name)


@on_x86
def test_it_finds_the_instruction_sets_that_the_system_reports(driver):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    wanted = {
        "avx512-vnni": {"avx512_vnni", "avx512bw", "avx512vl"},
        "avx2": {"avx2", "fma", "f16c"},
        "portable": set(),
    }
    assert list(output(driver)) == [name for name, needed in wanted.items() if needed <= flags]


@on_x86
def test_the_avx512_file_with_its_intrinsics_written_out(tmp_path, driver, expected):
    if output(driver)[0] != "avx2":
        pytest.skip("only for a processor that has AVX2 and cannot run the real instructions")
    standin = compiled(tmp_path, [STANDIN, *(path for path in FILES if path.name != "avx2.c")])
    assert_agrees(output(standin, "avx512-vnni"), expected, "avx512-vnni")


@on_x86
@pytest.mark.full
@needs("qemu-x86_64")
def test_the_same_program_runs_on_a_processor_without_avx(driver):
    old = ["qemu-x86_64", "-cpu", "core2duo", driver]
    assert list(output(*old)) == ["portable"]
    assert np.array_equal(output(*old, "portable"), output(driver, "portable"))


@pytest.mark.full
@needs("qemu-aarch64")
@pytest.mark.skipif(not ARM_LIBRARIES.exists(), reason="needs libc6-arm64-cross")
def test_arm_gives_the_same_bits(tmp_path, expected):
    arm = compiled(tmp_path, target="aarch64-linux-gnu.2.17")
    for processor, names in {"neoverse-n1": ["neon-dotprod", "portable"], "cortex-a53": ["portable"]}.items():
        command = ["qemu-aarch64", "-L", ARM_LIBRARIES, "-cpu", processor, arm]
        assert list(output(*command)) == names
        assert np.array_equal(output(*command, names[0]), expected)


@pytest.mark.full
@needs("gcc")
def test_under_the_address_and_undefined_behaviour_sanitizers(tmp_path, expected):
    """Zig's compiler adds the checks, but has no runtime for the address sanitizer, so gcc links its own."""
    checks = ["-Xclang", "-fsanitize=address", "-fsanitize=undefined", "-fsanitize-trap=undefined", "-fPIC", "-g"]
    objects = [tmp_path / f"{path.stem}.o" for path in FILES]
    for path, made in zip(FILES, objects, strict=True):
        # With the checks in, optimizing the unrolled tiles would take longer than the rest of this test.
        run_compiler([*checks, "-O0", "-I", SOURCES, "-c", path, "-o", made], host_target())
    assert all(b"__asan_report" in (tmp_path / f"{name}.o").read_bytes() for name in ("forward", "portable"))
    subprocess.run(["gcc", "-fsanitize=address", *objects, "-lm", "-o", tmp_path / "driver"], check=True)
    for name in output(tmp_path / "driver"):
        assert_agrees(output(tmp_path / "driver", name), expected, name)
