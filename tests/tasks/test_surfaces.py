import pytest
import torch

from metaopt.draws import Draws
from metaopt.optimizers import SGD
from metaopt.tasks import Quadratics, Surface
from metaopt.training import Exam, Method, compare

MINIMA = {"ravine": (0, 0), "saddle": (0, 1), "rosenbrock": (1, 1), "beale": (3, 0.5)}


@pytest.mark.parametrize("shape", MINIMA)
def test_the_known_minimum_is_zero_and_in_view_with_the_starts(shape):
    task, point = Surface(shape), torch.tensor([MINIMA[shape]], dtype=torch.float64)
    loss, grad, _ = task.gradient(point, {}, {})
    assert loss == 0 and not grad.any()
    assert torch.linalg.eigvalsh(task.hessian(point, {}, {})).min() > 0
    contours, points = task.contours(), torch.cat([point, task.initial_params(Draws.of(0, "start", range(50)))])
    for axis, values in zip("xy", points.T, strict=True):
        assert contours[axis][0] < values.min() and values.max() < contours[axis][-1]


def test_the_saddle_curves_both_ways():
    curvatures = torch.linalg.eigvalsh(Surface("saddle").hessian(torch.zeros(1, 2), {}, {})[0])
    assert curvatures[0] < 0 < curvatures[1]


def test_contours_have_a_line_for_each_y():
    contours = Surface("rosenbrock").contours(points=7)
    x, y = contours["x"][1], contours["y"][4]
    assert contours["loss"][4][1] == pytest.approx((1 - x) ** 2 + 100 * (y - x**2) ** 2)


def test_the_path_down_the_ravine_is_geometric():
    details = compare(Exam(Surface("ravine"), "test", 2, 5), {"sgd": Method(SGD(lr=0.015))}, tuned=[]).details
    path = torch.tensor(details["methods"]["sgd"]["path"])
    torch.testing.assert_close(path, path[0] * torch.tensor([1 - 0.015, 1 - 1.5]) ** torch.arange(6)[:, None])
    assert "surface" in details


@pytest.mark.parametrize(("distribution", "mean", "variance"), [("uniform", 0.5, 1 / 12), ("gaussian", 0, 1)])
def test_quadratics_are_drawn_as_stated(distribution, mean, variance):
    task, draws = Quadratics(10, distribution), Draws.of(0, "test", range(1000))
    for x in task.sample(draws, "test").data.values():
        assert (x.mean().item(), x.var().item()) == pytest.approx((mean, variance), abs=0.04 * variance**0.5)
    assert task.initial_params(draws).std().item() == pytest.approx(0.01, rel=0.03)
