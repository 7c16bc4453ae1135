import pytest
import torch
from torch.autograd import forward_ad

import metaopt
from metaopt.optimizers import Adam, AdamW

pytestmark = pytest.mark.usefixtures("seeded_torch")
SHAPE = 3, 3001


def unrolled(rule, start):
    """A tenth of the gradient is always exactly 0."""
    state, curvature = rule.init(start), torch.arange(SHAPE[1]) % 10
    for _ in range(4):
        state = rule(state, curvature * (state.params + state.params.sin() + 5))
    return state


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("own_rates", [False, True])
@pytest.mark.parametrize("rule", [Adam(lr=0.3, eps=0.1), AdamW(lr=0.1, beta2=0.9, bias_correction=False)], ids=repr)
def test_the_fused_step_has_autograds_derivatives(rule, order, own_rates):
    def results(start, rates):
        inputs = [x.requires_grad_() for x in ([start, rates] if own_rates else [start])]
        state = unrolled(rule.replace(lr=rates) if own_rates else rule, start)
        value = state.params.square().sum() + state.memory["v"].sum() + state.memory["m"].sum()
        derivatives = torch.autograd.grad(value, inputs, create_graph=order > 1)
        if order > 1:
            derivatives = torch.autograd.grad(derivatives[0].square().sum(), inputs)
        return state.memory["m"], state.params, derivatives[0][:, torch.arange(SHAPE[1]) % 10 > 0], *derivatives[1:]

    start, rates = torch.randn(SHAPE), rule.lr * torch.tensor([[0.5], [1], [2]])
    expected, found = results(start.double(), rates.double()), results(start, rates)
    assert "FusedAdam" in found[0].grad_fn.name()
    for got, wanted in zip(found, expected, strict=True):
        assert (got - wanted).norm() <= 1e-4 * wanted.norm()


def test_a_gradient_of_zero_leaves_the_derivative_finite():
    start = torch.randn(SHAPE, requires_grad=True)
    (derivative,) = torch.autograd.grad(unrolled(Adam(), start).params.sum(), start)
    assert torch.equal(derivative[:, ::10], torch.ones_like(start[:, ::10]))


def test_forward_mode_and_vmap_still_pass_through_adam():
    start, tangent = torch.randn(2, *SHAPE)

    def final(start):
        return unrolled(Adam(lr=0.1), start).params

    with metaopt.backend("reference"):
        value, slope = torch.func.jvp(final, (start,), (tangent,))
    with forward_ad.dual_level():
        torch.testing.assert_close(forward_ad.unpack_dual(final(forward_ad.make_dual(start, tangent))).tangent, slope)
    torch.testing.assert_close(torch.vmap(final)(start[None])[0], value)
