"""The fused gradient of least squares against autograd in float64."""

import pytest
import torch

from metaopt.kernels.quadratics_cpu import derivative


@pytest.mark.parametrize(("problems", "sharing", "n"), [(1, 1, 1), (3, 4, 10), (2, 1, 32), (2, 3, 37)])
def test_loss_and_gradient(problems, sharing, n, seeded_torch):
    w, y, theta = torch.randn(problems, n, n), torch.randn(problems, 1, n), torch.randn(n, problems * sharing).T
    exact = theta.double().requires_grad_()
    loss = (exact.unflatten(0, (problems, -1)) @ w.double().mT - y).square().sum(2).flatten()
    expected = loss, torch.autograd.grad(loss.sum(), exact)[0]
    torch.testing.assert_close(derivative(w, y, theta), expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("shape", [(4, 6), (3, 5)])
def test_weights_that_do_not_fit_are_refused(shape):
    with pytest.raises(ValueError, match="do not fit"):
        derivative(torch.zeros(2, 5, 5), torch.zeros(2, 1, 5), torch.zeros(shape))
