"""MAML and its relatives, against learn2learn, plain loops and closed forms."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from metaopt.draws import Draws
from metaopt.optimizees import MLP, Conv4
from metaopt.optimizers import SGD, Adam, Grouped, MetaSGD
from metaopt.tasks import Quadratics
from metaopt.training import Method, Reptile, Start, Trainer, Truncated

RATE, STEPS = 0.05, 2
pytestmark = pytest.mark.usefixtures("seeded_torch")


def meta_gradient(task, rule, estimator, meta_batch):
    """The method, the gradient of each of its parameters, and the problems that gave it."""
    method = Method(rule, Start(learned=True))
    values = Trainer(updates=1, horizon=STEPS, meta_batch=meta_batch).source(task, method, estimator)().values
    return method, values, task.sample(Draws.of(0, "train", range(meta_batch)), "train").data


def network_at_start(task, method):
    network = copy.deepcopy(task.optimizee.module).double().train()
    vector_to_parameters(method.start.weights.params[0].detach().double(), network.parameters())
    return network


def losses_of(data):
    """For each episode, the support loss and the query loss of a function from images to logits."""

    def loss(part, row, predict):
        return cross_entropy(predict(data[part][row].double()), data[f"{part}_labels"][row])

    return [(partial(loss, "support", row), partial(loss, "query", row)) for row in range(len(data["support"]))]


def plain_maml(network, data, rates, second_order):
    """The mean query loss. `rates` has one for each tensor that adapts."""
    total = 0
    for support, query in losses_of(data):
        weights = dict(network.named_parameters())
        for _ in range(STEPS):
            grads = torch.func.grad(
                lambda w, support=support: support(partial(functional_call, network, (w, buffers_of(network))))
            )(weights)
            weights = {
                k: x - rates.get(k, 0) * (grads[k] if second_order else grads[k].detach()) for k, x in weights.items()
            }
        total = total + query(partial(functional_call, network, (weights, buffers_of(network))))
    return total / len(data["support"])


def buffers_of(network):
    return {name: x.clone() for name, x in network.named_buffers()}


def assert_gradient(found, loss, parameters):
    expected = parameters_to_vector(
        [x.contiguous() for x in torch.autograd.grad(loss, list(parameters), retain_graph=True, materialize_grads=True)]
    )
    assert (found.flatten() - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("meta_batch", [1, 4])
@pytest.mark.parametrize("second_order", [True, False])
def test_maml_equals_learn2learn(make_episodes, second_order, meta_batch):
    learn2learn, task = pytest.importorskip("learn2learn"), make_episodes()
    method, (found,), data = meta_gradient(task, SGD(lr=RATE), Truncated("query", "last", second_order), meta_batch)
    maml, total = learn2learn.algorithms.MAML(network_at_start(task, method), RATE, first_order=not second_order), 0
    for support, query in losses_of(data):
        learner = maml.clone()
        for _ in range(STEPS):
            learner.adapt(support(learner))
        total = total + query(learner) / meta_batch
    assert_gradient(found, total, maml.parameters())


def own_network(input_shape, outputs):
    """With a tied weight, a frozen layer, a weight that is never used, and layer norm."""
    first, second, frozen = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(256, 6).requires_grad_(False)
    second.weight, first.unused = first.weight, nn.Parameter(torch.ones(2))
    return nn.Sequential(nn.Flatten(), frozen, first, nn.LayerNorm(6), nn.Tanh(), second, nn.Linear(6, outputs))


@pytest.mark.parametrize("meta_batch", [1, 4])
@pytest.mark.parametrize("second_order", [True, False])
@pytest.mark.parametrize("downsample", ["pool", "stride"])
def test_maml_equals_a_plain_loop(make_episodes, downsample, second_order, meta_batch):
    task = make_episodes(network=partial(Conv4, filters=16, downsample=downsample))
    method, (found,), data = meta_gradient(task, SGD(lr=RATE), Truncated("query", "last", second_order), meta_batch)
    network = network_at_start(task, method)
    loss = plain_maml(network, data, dict.fromkeys(task.layout.shapes, RATE), second_order)
    assert_gradient(found, loss, network.parameters())


def test_maml_on_a_users_own_network(make_episodes):
    task = make_episodes(network=own_network)
    method, (found,), data = meta_gradient(task, SGD(lr=RATE), Truncated("query", "last", True), 3)
    network = copy.deepcopy(task.optimizee.module).double()
    trained = [x for x in network.parameters() if x.requires_grad]
    vector_to_parameters(method.start.weights.params[0].detach().double(), trained)
    assert_gradient(found, plain_maml(network, data, dict.fromkeys(task.layout.shapes, RATE), True), trained)


@pytest.mark.parametrize("kind", ["maml", "fomaml", "reptile"])
def test_closed_forms_on_a_quadratic(kind):
    estimator = Reptile() if kind == "reptile" else Truncated("held_out", "last", second_order=kind == "maml")
    method, (found,), data = meta_gradient(Quadratics(4).to("cpu", torch.float64), SGD(lr=RATE), estimator, 3)
    matrix, start = data["W"], method.start.weights.params.detach().T
    hessian, best = 2 * matrix.mT @ matrix, torch.linalg.solve(matrix, data["y"].mT)
    shrink = (torch.eye(4) - RATE * hessian).matrix_power(STEPS)
    end = best + shrink @ (start - best)
    forms = {"maml": shrink @ hessian @ (end - best), "fomaml": hessian @ (end - best), "reptile": start - end}
    torch.testing.assert_close(found, forms[kind].mean(0).T)


def test_anil_adapts_the_head_and_learns_every_layer(make_episodes):
    task, rule = make_episodes(), Grouped(rules={"head.*": SGD(lr=1.0)}, lr=RATE)
    method, (found,), data = meta_gradient(task, rule, Truncated("query", "last", True), 2)
    network = network_at_start(task, method)
    assert_gradient(
        found, plain_maml(network, data, {"head.weight": RATE, "head.bias": RATE}, True), network.parameters()
    )


def test_meta_sgd_learns_the_rates_and_the_start(make_episodes):
    task, rule = make_episodes(), MetaSGD()
    rule.bind(task.layout)
    rule.rates.data.normal_(0, RATE)
    method, (of_rates, of_start), data = meta_gradient(task, rule, Truncated("query", "last", True), 2)
    network, rates = network_at_start(task, method), rule.rates.detach().double().requires_grad_()
    loss = plain_maml(network, data, {name: x[0] for name, x in task.layout.unflatten(rates[None]).items()}, True)
    assert_gradient(of_rates, loss, [rates])
    assert_gradient(of_start, loss, network.parameters())


def test_reptile_moves_the_start_towards_the_adapted_weights(make_episodes, tmp_path):
    task = make_episodes(network=partial(MLP, init_std=None)).to("cpu", torch.float64)
    method, _, data = meta_gradient(task, Adam(lr=0.01, beta1=0.0), Reptile(), 3)
    start, ends = method.start.weights.params[0].detach().clone(), []
    for support, _ in losses_of(data):
        network = copy.deepcopy(network_at_start(task, method))
        optimizer = torch.optim.Adam(network.parameters(), lr=0.01, betas=(0.0, 0.999))
        for _ in range(STEPS):
            optimizer.zero_grad()
            support(network).backward()
            optimizer.step()
        ends.append(parameters_to_vector(network.parameters()))
    trainer = Trainer(updates=1, horizon=STEPS, meta_batch=3, validation_tasks=1)
    trainer.fit(task, method, SGD(lr=0.5), tmp_path, Reptile())
    torch.testing.assert_close(method.start.weights.params[0], start.lerp(torch.stack(ends).mean(0), 0.5))
