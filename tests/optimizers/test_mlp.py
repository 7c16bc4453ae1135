import copy

import numpy as np
import pytest
import torch

import metaopt
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.mlp import PerParameterMLP

OUTPUTS = "plain", "normalised", "orthogonalised"


def perturbed(**arguments):
    rule = PerParameterMLP(**arguments)
    for x in rule.parameters():
        x.detach().add_(0.05 * torch.randn_like(x))
    return rule


def moved(rule, grads, shape, start=None):
    start = torch.linspace(-1, 1, grads.shape[2]) if start is None else start
    state = rule.init(start.to(grads)[None], Layout({"w": shape}), horizon=len(grads))
    with torch.no_grad():
        start = state.params
        for grad in grads:
            state = rule(state, grad)
    return state.params - start


def test_steps_follow_the_formulas_weight_by_weight(seeded_torch):
    rule, grads = perturbed(lr=0.1).double(), torch.randn(3, 1, 12, dtype=torch.float64)
    first, second, head, changes = (x.detach().numpy() for x in rule.parameters())
    betas = 1 - np.float32(1 - np.float32([0.9, 0.99, 0.999, 0.999, 0.9, 0.99, 0.999])) * np.exp(3 * changes)
    start = theta = torch.linspace(-1, 1, 12).double().view(3, 4).numpy()
    m, v, rows, columns = [0] * 3, 0, [0] * 3, [0] * 3
    for t, g in enumerate(grads.view(3, 3, 4).numpy()):
        m, v = [b * x + (1 - b) * g for b, x in zip(betas, m, strict=False)], betas[3] * v + (1 - betas[3]) * g**2
        rows, columns = (
            [b * x + (1 - b) * (g**2).mean(axis, keepdims=True) + 0 * g for b, x in zip(betas[4:], old, strict=True)]
            for axis, old in ((1, rows), (0, columns))
        )
        s = rows[2].mean()
        r, c, m_unit = [x / s for x in rows], [x / s for x in columns], [x / s**0.5 for x in m]
        adam, by_r, by_c = (v / s + 1e-6) ** -0.5, [(x + 1e-6) ** -0.5 for x in r], [(x + 1e-6) ** -0.5 for x in c]
        factored = [x * y for x, y in zip(by_r, by_c, strict=True)]
        features = [g / s**0.5, theta, *m_unit, v / s, *(x * adam for x in m_unit), adam]
        features += [g / s**0.5 * p for p in factored] + [x * p for x, p in zip(m_unit, factored, strict=True)]
        features = np.stack([x / np.sqrt((x**2).mean() + 1e-5) for x in [*features, *r, *by_r, *c, *by_c]], -1)
        times = np.tanh(t / np.array([1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5]) - 1)
        theta = theta.copy()
        for index in np.ndindex(3, 4):
            hidden = np.maximum(second @ [*np.maximum(first @ [*features[index], *times, 1], 0), 1], 0)
            d, a = head @ [*hidden, 1]
            theta[index] -= 0.1 * d * np.exp(0.001 * a)
    np.testing.assert_allclose(moved(rule, grads, (3, 4)).view(3, 4), theta - start, rtol=1e-6)


@pytest.mark.parametrize("output", OUTPUTS)
def test_the_fused_step_is_the_plain_one_at_any_scale_of_the_loss(output, seeded_torch):
    rule, grads = perturbed(output=output, lr=0.05), torch.randn(5, 1, 6 * 40)
    with metaopt.backend("reference"):
        expected = moved(rule, grads, (6, 5, 8))
    for scale in 1, 1e-8, 1e8:
        torch.testing.assert_close(moved(rule, grads * scale, (6, 5, 8)), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("time", [False, True])
def test_mirrored_it_steps_by_the_difference_of_the_network_and_its_mirror_image(time, seeded_torch):
    rule, grads = perturbed(mirrored=True, time=time, lr=1e-9).double(), torch.randn(3, 1, 12, dtype=torch.float64)
    rule.head.detach()[1] = 0
    half = PerParameterMLP(time=time, lr=1e-9).double()
    half.load_state_dict(rule.state_dict())
    start = torch.linspace(-1, 1, 12).double()
    expected = moved(half, grads, (3, 4)) - moved(half, -grads, (3, 4), -start)
    torch.testing.assert_close(moved(rule, grads, (3, 4)), expected, rtol=1e-4, atol=1e-14)


@pytest.mark.parametrize("mirrored", [False, True])
def test_untrained_it_steps_along_the_orthogonalised_momentum_at_a_set_size(mirrored, seeded_torch):
    grad = torch.randn(1, 1, 8 * 64)
    step = moved(PerParameterMLP(output="orthogonalised", mirrored=mirrored, lr=0.1), grad, (8, 64)).view(8, 64)
    left, _, right = torch.linalg.svd(grad.view(8, 64), full_matrices=False)
    assert torch.cosine_similarity(step.flatten(), -(left @ right).flatten(), 0) > 0.97
    assert step.square().mean().sqrt() == pytest.approx(0.1 / 8, rel=1e-4)


@pytest.mark.parametrize("shape", [(4, 30), (30, 4), (120,)])
def test_a_steps_size_follows_its_formula(shape, seeded_torch):
    rule, grads = PerParameterMLP(output="normalised", lr=1e-9).double(), torch.randn(4, 1, 120).double() + 0.3
    rule.sizing.detach().normal_(std=0.3)
    step = moved(rule, grads, shape) - moved(rule, grads[:3], shape)
    signals, g = [], grads[:, 0].numpy()
    for beta in 0.9, 0.99:
        shares = (1 - beta) * beta ** np.arange(3, -1, -1)
        signals.append(np.mean((shares @ g) ** 2) / np.mean(shares @ g**2 * (1 - beta) / 2))
    signals.append(np.sum(np.linspace(-1, 1, 120) ** 2) / shape[0])
    aspect = np.tanh(np.log(shape[1] / shape[0]) / 3) if len(shape) > 1 else 0
    signals = [*np.tanh(np.log(signals) / 2), max(aspect, 0), max(-aspect, 0), 1]
    size = np.exp(2 * rule.sizing[2 - len(shape)].detach().numpy() @ signals)
    assert 1e9 * step.square().mean().sqrt() == pytest.approx(size / shape[-1] ** 0.5, rel=1e-4)


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_tensor_that_never_has_a_gradient_stays(output, seeded_torch):
    assert not moved(perturbed(output=output), torch.zeros(3, 1, 12), (3, 4)).any()


def test_without_a_horizon_the_adapter_keeps_the_rate_constant(seeded_torch):
    models, x = [torch.nn.Linear(5, 3)], torch.randn(4, 5)
    models.append(copy.deepcopy(models[0]))
    for model, decay in zip(models, ("linear", "none"), strict=True):
        optimizer = metaopt.TorchOptimizer(model.parameters(), PerParameterMLP(decay=decay))
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(models[0].weight, models[1].weight)
