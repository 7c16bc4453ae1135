from functools import partial

import pytest
import torch

import metaopt
from metaopt.optimizees import MLP
from metaopt.tasks.classification import Classification
from metaopt.tasks.supervised import Labelled

pytestmark = pytest.mark.usefixtures("seeded_torch")
SHAPES = [  # Features, width, depth, batch, problems and rows.
    (784, 20, 1, 128, 1, 1),
    (50, 33, 3, 49, 2, 6),
    (3, 1, 2, 1, 3, 3),
    (17, 5, 0, 16, 1, 5),
    (70, 2, 1, 7, 2, 2),
    (37, 61, 2, 75, 1, 2),
    (5, 48, 1, 3, 1, 1),
]


def draw(activation, features, width, depth, batch, problems, rows):
    task = Classification(partial(MLP, width=width, depth=depth, activation=activation), (features,), 7, "float32")
    data = Labelled(torch.rand(problems, batch, features), torch.randint(7, (problems, batch)), train=True)
    return task, (0.2 * torch.randn(rows, task.layout.size)).requires_grad_(), data


def derivatives(task, params, batch, direction, third):
    loss, grad, _ = task.gradient(params, {}, batch, differentiable=True)
    (second,) = torch.autograd.grad((grad * direction).sum() + loss.square().sum(), params, create_graph=third)
    return loss, grad, second, *(torch.autograd.grad(second.square().sum(), params) if third else ())


@pytest.mark.parametrize("third", [False, True])
@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu"])
@pytest.mark.parametrize("shape", SHAPES)
def test_derivatives_are_autograds_in_float64(shape, activation, third):
    task, params, batch = draw(activation, *shape)
    direction = torch.randn_like(params)
    fused = derivatives(task, params, batch, direction, third)
    assert "FusedGradient" in fused[1].grad_fn.name()
    with metaopt.backend("reference"):
        exact = params.detach().double().requires_grad_(), batch._replace(inputs=batch.inputs.double())
        expected = derivatives(task.to("cpu", torch.float64), *exact, direction.double(), third)
    for found, wanted in zip(fused, expected, strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu"])
def test_a_nan_row_shows_and_spoils_no_other(activation):
    task, params, batch = draw(activation, *SHAPES[1])
    before = task.gradient(params, {}, batch)[1]
    params.detach()[2, 0] = torch.nan
    loss, grad, _ = task.gradient(params, {}, batch)
    assert loss.isnan().tolist() == [row == 2 for row in range(6)]
    assert torch.equal(grad[~loss.isnan()], before[~loss.isnan()])


@pytest.mark.parametrize(("problems", "rows"), [(1, 1), (1, 2), (2, 2), (2, 4)])
def test_spare_threads_share_a_rows_batch(monkeypatch, problems, rows):
    task, params, batch = draw("tanh", 784, 50, 1, 128, problems, rows)
    direction, results = torch.randn_like(params), []
    for threads in 1, 8:
        monkeypatch.setattr("metaopt.kernels.simd.threads", lambda threads=threads: threads)
        results.append(derivatives(task, params, batch, direction, third=False))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bias", [-60.0, -17.0, -1.0])
def test_a_unit_that_is_nearly_off_keeps_its_relative_accuracy(bias):
    task, params, batch = draw("sigmoid", *SHAPES[4])
    task.layout.unflatten(params.detach())["hidden.0.bias"].fill_(bias)
    found = task.layout.unflatten(task.gradient(params, {}, batch)[1])["hidden.0.weight"]
    exact = params.detach().double(), {}, batch._replace(inputs=batch.inputs.double())
    wanted = task.layout.unflatten(task.to("cpu", torch.float64).gradient(*exact)[1])["hidden.0.weight"]
    assert (found - wanted).norm() <= 2e-5 * wanted.norm()


@pytest.mark.parametrize("label", [-1, 7])
def test_a_label_out_of_range_is_refused(label):
    task, params, batch = draw("relu", *SHAPES[2])
    with pytest.raises(IndexError, match="Labels must lie"):
        task.gradient(params, {}, batch._replace(labels=torch.full_like(batch.labels, label)))


def test_a_task_with_its_own_loss_keeps_it():
    class Doubled(Classification):
        def loss(self, params, buffers, batch):
            return 2 * super().loss(params, buffers, batch)[0], buffers

    task, params, batch = draw("tanh", *SHAPES[3])
    doubled = Doubled(task.optimizee.module, (17,), 7, "float32")
    torch.testing.assert_close(doubled.gradient(params, {}, batch)[1], 2 * task.gradient(params, {}, batch)[1])
