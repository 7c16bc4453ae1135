"""The kernels built for other hardware. Compilers read their settings on import, so each needs its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_kernel_tests(kernel, **environment):
    tests = str(Path(__file__).with_name("test_lstm.py"))
    summary = python("-m", "pytest", "-qp", "no:cacheprovider", tests, "-k", kernel, **environment).splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="This CPU has no AVX-512 to turn off.")
def test_the_numba_kernel_without_avx512(tmp_path):
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert python("-c", "from metaopt.kernels.simd import LANES; print(LANES)", **haswell).strip() == "16"
    run_kernel_tests("numba", **haswell)


def test_the_gpu_kernel_in_the_interpreter():
    pytest.importorskip("triton")
    run_kernel_tests("triton", TRITON_INTERPRET="1")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["step_kernel", "replay_kernel"])
def test_the_gpu_kernel_compiles_without_spills(name, capability, spills):
    """Sizes are arguments, so this is the build that every shape gets."""
    from metaopt.kernels import lstm_gpu

    assert not spills(getattr(lstm_gpu, name), capability, lstm_gpu.OPTIONS)
