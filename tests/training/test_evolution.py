import pytest
import torch

from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizers import SGD, CoordinatewiseLSTM, Now, Rule
from metaopt.optimizers.mlp import PerParameterMLP
from metaopt.tasks import Quadratics
from metaopt.training import ES, PES, ESSingle, Method, Start, Trainer, Truncated
from metaopt.training.evolution import _Particles

HORIZON = 6


class Drift(Rule):
    """θ ← θ − 0.05·g + φ is linear in φ, so on a quadratic the meta-loss is quadratic too."""

    name, rowwise = "drift", True

    def __post_init__(self):
        super().__post_init__()
        self.phi = torch.nn.Parameter(torch.tensor([0.3, -0.2]))

    def update(self, now: Now, memory):
        return now.params - 0.05 * now.grad + self.phi, memory


def over_an_episode(estimator, window, pairs=250_000):
    task = Quadratics(dimension=2).to("cpu", torch.float64)
    source = Trainer(updates=1, horizon=HORIZON, unroll=window, meta_batch=pairs).source(
        task, Method(Drift()), estimator
    )
    return sum(source().values[0] for _ in range(HORIZON // window))


@pytest.mark.parametrize(("kind", "window"), [(ES, HORIZON), (PES, 2), (ESSingle, 2), (PES, 1), (ESSingle, 1)])
def test_estimates_add_up_to_the_exact_gradient_of_a_quadratic(kind, window):
    exact = over_an_episode(Truncated(second_order=True), HORIZON) * (HORIZON // window)
    assert (over_an_episode(kind(noise=0.1), window) - exact).norm() < 0.02 * exact.norm()


def test_plain_es_in_short_windows_has_the_bias_of_truncation():
    truncated, estimate = over_an_episode(Truncated(second_order=True), 2), over_an_episode(ES(noise=1e-3), 2)
    assert (estimate - truncated).norm() < 0.02 * truncated.norm()
    assert (estimate - over_an_episode(PES(), 2)).norm() > 0.5 * truncated.norm()


@pytest.mark.parametrize("make", [PerParameterMLP, CoordinatewiseLSTM, lambda: SGD(lr=0.1, learn=("lr",))])
def test_particles_at_once_are_particles_in_a_loop(make, seeded_torch):
    rule, grad = make(), torch.randn(4, 40)
    values = {name: x.detach() + 0.1 * torch.randn(4, *x.shape) for name, x in rule.named_parameters()}
    together, apart = _Particles(rule, values), _Particles(rule, values)
    assert together.at_once
    apart.at_once = False
    with torch.no_grad():
        moved = [
            x.forward(rule.init(torch.ones(4, 40)), grad, torch.ones(4), None).params - 1 for x in (together, apart)
        ]
    torch.testing.assert_close(*moved, rtol=1e-3, atol=1e-6)
    assert moved[0].abs().max() > 1e-4


def test_a_diverged_row_loses_to_its_partner():
    loss, difference = ES(normalize=True)._compared(torch.tensor([[float("nan"), 2.0], [1.0, 3.0]]))
    assert difference.tolist() == [1.0, -1.0] and loss.isfinite().all()


def test_accuracy_can_be_the_objective(make_episodes, tmp_path):
    task, method = make_episodes(noise=0.6), Method(SGD(lr=1e-3, learn=("lr",)))
    source = Trainer(updates=1, horizon=2, meta_batch=24).source(task, method, ES("error", "last", noise=2.0))
    error, (slope,) = source()
    assert 0 < error < 1 and slope < 0  # The rate is far too small.


def test_what_cannot_be_trained_is_refused():
    with pytest.raises(UserError, match="not a start"):
        Trainer(updates=1).source(Quadratics(), Method(SGD(), Start(learned=True)), PES())
    task = Quadratics()
    with pytest.raises(UserError, match="to classify"):
        PES("error").begin(task, Method(SGD()), task.sample(Draws.of(0, "", range(1)), "train"), 5)
