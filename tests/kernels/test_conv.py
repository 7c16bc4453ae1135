import pytest
import torch
from torch.nn import functional

from metaopt.kernels import conv_cpu, conv_norm
from metaopt.kernels.conv import convolve


@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_agrees_with_finite_differences_to_second_order(stride):
    torch.manual_seed(0)
    maps = torch.randn(2, 4, 5, 4, dtype=torch.float64, requires_grad=True)
    filters = torch.randn(6, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(convolve(maps, filters, stride), torch.conv2d(maps, filters, None, stride, 1, groups=2))
    assert torch.autograd.gradcheck(convolve, (maps, filters, stride), fast_mode=True)
    assert torch.autograd.gradgradcheck(convolve, (maps, filters, stride), fast_mode=True)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("images", "height", "width"), [(1, 1, 1), (3, 4, 7), (17, 4, 4), (5, 23, 22), (4, 41, 43)])
def test_the_cpus_kernels_are_torchs_convolution(stride, images, height, width):
    torch.manual_seed(0)
    maps, filters = torch.randn(images, 64, height, width).requires_grad_(), torch.randn(128, 32, 3, 3).requires_grad_()
    outputs = torch.conv2d(maps.double(), filters.double(), None, stride, 1, groups=2).float()
    operands = [maps, filters, torch.randn_like(outputs)]
    for wanted, expected in enumerate([*torch.autograd.grad(outputs, operands[:2], operands[2]), outputs]):
        given = [None if n == wanted else x for n, x in enumerate(operands)]
        found = conv_cpu.gradient(maps.shape, filters.shape, stride, *given)
        assert (found - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize("wanted", range(3))
def test_the_number_of_threads_changes_no_bit(monkeypatch, wanted):
    torch.manual_seed(0)
    operands, results = [torch.randn(shape) for shape in [(7, 32, 21, 21), (32, 32, 3, 3), (7, 32, 21, 21)]], []
    shapes, operands[wanted] = [x.shape for x in operands[:2]], None
    for threads in 1, 11:
        monkeypatch.setattr("metaopt.kernels.simd.threads", lambda threads=threads: threads)
        results.append(conv_cpu.gradient(*shapes, 1, *operands))
    assert torch.equal(*results)


def test_a_nan_spoils_no_other_image_or_group():
    torch.manual_seed(0)
    maps, filters = torch.randn(5, 64, 10, 11), torch.randn(64, 32, 3, 3)
    before = convolve(maps, filters, 1)
    maps[1, 40, -1, -1] = torch.nan
    changed = (convolve(maps, filters, 1) != before).unflatten(1, (2, -1)).flatten(2).any(2)
    assert changed.nonzero().tolist() == [[1, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pooling_follows_the_gains_and_breaks_ties_as_torch_does(dtype):
    torch.manual_seed(0)
    maps = torch.randint(3, (2, 32, 7, 5)).to(dtype).requires_grad_()
    gain, offset = torch.randint(3, (32,)) - 1.0, torch.ones(32)
    (pooled,) = conv_norm.fused(maps, gain, offset, pool=True, eps=None)
    expected = torch.max_pool2d((maps * gain[:, None, None] + 1).relu(), 2)
    assert torch.equal(pooled, expected)
    assert torch.equal(torch.autograd.grad(pooled.sum(), maps)[0], torch.autograd.grad(expected.sum(), maps)[0])


@pytest.mark.parametrize("eps", [1e-3, None])
@pytest.mark.parametrize("pool", [True, False])
@pytest.mark.parametrize("shape", [(2, 32, 2, 3), (5, 64, 21, 14)])
def test_the_fused_norm_has_the_two_derivatives_of_torchs_layers(shape, pool, eps):
    def layers(maps, gain, offset, pool, eps):
        running = (None, None) if eps else (torch.zeros(shape[1]).double(), torch.full(gain.shape, 0.5).double())
        out = functional.batch_norm(maps, *running, gain, offset, training=bool(eps), eps=eps or 0.5).relu()
        return (functional.max_pool2d(out, 2) if pool else out,)

    def derivatives(function, dtype):
        torch.manual_seed(0)
        inputs = [(0.5 + torch.randn(size)).to(dtype).requires_grad_() for size in (shape, shape[1], shape[1])]
        out = function(*inputs, pool, eps)[0]
        first = torch.autograd.grad((out + torch.randn(out.shape)).square().sum(), inputs, create_graph=True)
        return out, *first, *torch.autograd.grad(first, inputs, [torch.randn(x.shape).to(dtype) for x in first])

    for got, wanted in zip(
        derivatives(conv_norm.fused, torch.float32), derivatives(layers, torch.float64), strict=True
    ):
        assert (got - wanted).norm() < 1e-5 * wanted.norm()
