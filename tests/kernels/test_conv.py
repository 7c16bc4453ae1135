import pytest
import torch

from metaopt.kernels import conv_direct
from metaopt.kernels.conv import convolve
from metaopt.kernels.conv_pool import summarise


@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_agrees_with_finite_differences_to_second_order(stride):
    torch.manual_seed(0)
    maps = torch.randn(2, 4, 5, 4, dtype=torch.float64, requires_grad=True)
    filters = torch.randn(6, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(convolve(maps, filters, stride), torch.conv2d(maps, filters, None, stride, 1, groups=2))
    assert torch.autograd.gradcheck(convolve, (maps, filters, stride), fast_mode=True)
    assert torch.autograd.gradgradcheck(convolve, (maps, filters, stride), fast_mode=True)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("images", "height", "width"), [(1, 1, 1), (3, 4, 7), (5, 23, 22)])
def test_the_direct_products_are_torchs_convolution(stride, images, height, width):
    torch.manual_seed(0)
    maps, filters = torch.randn(images, 64, height, width).requires_grad_(), torch.randn(128, 32, 3, 3).requires_grad_()
    outputs = torch.conv2d(maps.double(), filters.double(), None, stride, 1, groups=2).float()
    operands = [maps, filters, torch.randn_like(outputs)]
    for wanted, expected in enumerate([*torch.autograd.grad(outputs, operands[:2], operands[2]), outputs]):
        given = [None if n == wanted else x for n, x in enumerate(operands)]
        found = conv_direct.gradient(maps.shape, filters.shape, stride, *given)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pooling_follows_the_signs_and_breaks_ties_as_torch_does(dtype):
    torch.manual_seed(0)
    maps = torch.randint(3, (2, 7, 5, 32)).to(dtype).requires_grad_()
    signs = torch.randint(2, (32,)) * 2.0 - 1
    pooled, (mean, variance) = summarise(maps, signs, pool=True)
    expected = torch.max_pool2d((maps * signs).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1) * signs
    assert torch.equal(pooled, expected)
    assert torch.equal(torch.autograd.grad(pooled.sum(), maps)[0], torch.autograd.grad(expected.sum(), maps)[0])
    torch.testing.assert_close((variance, mean), torch.var_mean(maps.float(), (0, 1, 2), correction=0))
