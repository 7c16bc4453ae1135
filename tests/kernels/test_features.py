"""The fused passes against the plain definition. Triton's run on a GPU, or in its interpreter."""

import importlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map

from metaopt.kernels import features, features_plain
from metaopt.kernels.features_plain import Matrix, Network

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TRITON = pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="There is no GPU.")
KERNELS = [
    pytest.param("features_cpu", "cpu", id="numba"),
    pytest.param("features_gpu", "cpu" if INTERPRETED else "cuda", id="triton", marks=TRITON),
]


@pytest.mark.parametrize(("name", "device"), KERNELS)
@pytest.mark.parametrize(
    ("batch", "rows", "columns", "width", "outputs"),
    [(1, 1, 1, 2, 1), (3, 1, 10, 4, 2), (2, 7, 65, 5, 2), (2, 33, 3, 8, 1), (1, 10 if INTERPRETED else 300, 97, 32, 1)],
)
def test_the_kernel_equals_the_plain_definition(name, device, batch, rows, columns, width, outputs, seeded_torch):
    moments, grad = torch.randn(batch, 4, rows, columns), torch.randn(batch, rows, columns)
    moments[:, 3].square_()
    grad[:, :, 1::5], moments[..., 1::5] = 0, 0  # Inputs that are always zero.
    lines = torch.rand(batch, 3, rows + columns)
    grad[2:], moments[2:], lines[2:] = 0, 0, 0  # A matrix that has had no gradient.
    matrix = Matrix(torch.randn_like(grad), grad, moments, lines, torch.rand(batch, 7))
    network = Network(
        *(torch.randn(batch, m, n + 1) / n**0.5 for m, n in [(width, 28), (width, width), (outputs, width)])
    )
    expected = features_plain.step(*tree_map(torch.Tensor.double, (matrix, network)))
    kernel, sent = (
        importlib.import_module(f"metaopt.kernels.{name}"),
        tree_map(lambda x: x.to(device), (matrix, network)),
    )
    for in_place in False, True:
        got = kernel.step(*sent, in_place)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, check_dtype=False, check_device=False)
        assert (got[1].data_ptr() == sent[0].moments.data_ptr()) == in_place


def test_the_check_at_the_start_of_a_run_tells_a_wrong_kernel():
    from metaopt.kernels import features_cpu

    features.check(features_cpu, torch.device("cpu"), width=4, outputs=2)

    def step(*given):
        stepped = features_cpu.step(*given)
        return stepped._replace(outputs=1.001 * stepped.outputs)

    spoilt = SimpleNamespace(step=step)
    with pytest.raises(ArithmeticError):
        features.check(spoilt, torch.device("cpu"), width=4, outputs=2)


@pytest.mark.skipif(INTERPRETED, reason="The interpreter compiles nothing.")
@pytest.mark.parametrize("name", ["update_kernel", "outputs_kernel"])
def test_the_gpu_kernel_compiles_without_spills(name, spills):
    from metaopt.kernels import features_gpu

    sizes = {"width": 4, "padded": 4, "outputs": 2} if name == "outputs_kernel" else {}
    assert not spills(getattr(features_gpu, name), 90, features_gpu.OPTIONS, sizes)


@pytest.mark.skipif(INTERPRETED, reason="This is the interpreter.")
def test_in_the_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-qp", "no:cacheprovider", __file__, "-k", "triton"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
