"""metaopt's networks after a caller has edited them, and modules that only resemble them."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import vector_to_parameters

from metaopt.draws import Draws
from metaopt.optimizees import MLP, Conv4

pytestmark = pytest.mark.usefixtures("seeded_torch")
DRAWS = Draws.of(0, "test", range(2))
EDITS = {
    "activation": (MLP, lambda net: setattr(net, "activation", nn.SiLU())),
    "hook": (MLP, lambda net: net.hidden[0].register_forward_hook(lambda _, __, output: 50 * output)),
    "relu": (Conv4, lambda net: setattr(net.block2, "relu", nn.Tanh())),
    "norm": (Conv4, lambda net: setattr(net.block1, "norm", nn.GroupNorm(4, 32))),
    "eps": (Conv4, lambda net: setattr(net.block4.norm, "eps", 1.0)),
}


def edited(kind, edit, *sizes):
    edit(network := kind(*sizes))
    return network


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_network_has_the_loss_and_gradient_of_its_forward(make_episodes, name):
    task = make_episodes(network=partial(edited, *EDITS[name]))
    params, batch = task.initial_params(DRAWS), task.batch(task.sample(DRAWS, "train"), 0)
    buffers = {key: x.expand(2, *x.shape[1:]) for key, x in task.initial_buffers().items()}
    loss, grad, _ = task.gradient(params, buffers, batch)
    network = edited(*EDITS[name], (1, 16, 16), 3)
    vector_to_parameters(params[1], network.parameters())
    expected = cross_entropy(network(batch.inputs[1]), batch.labels[1])
    torch.testing.assert_close(loss[1], expected)
    expected = torch.cat([x.flatten() for x in torch.autograd.grad(expected, [*network.parameters()])])
    torch.testing.assert_close(grad[1], expected, atol=1e-4 * expected.abs().max().item(), rtol=0)


def test_init_std_holds_for_an_edited_network_but_overwrites_no_weights_that_were_set(make_episodes):
    def starts(kind, edit):
        task = make_episodes(network=partial(edited, kind, edit))
        return task.layout.unflatten(task.initial_params(DRAWS))

    assert starts(*EDITS["activation"])["hidden.0.weight"].std().item() == pytest.approx(0.01, rel=0.05)
    assert starts(MLP, lambda net: net.head.bias.data.fill_(3))["head.bias"].eq(3).all()
    normed = starts(lambda *_: nn.Sequential(nn.Flatten(), nn.LayerNorm(256)), lambda net: setattr(net, "init_std", 1))
    assert normed["1.weight"].eq(1).all()
