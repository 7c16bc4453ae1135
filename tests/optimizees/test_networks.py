"""Rows of each network at once, against its plain `forward` on one row at a time."""

import copy
from fnmatch import fnmatch
from functools import partial

import pytest
import torch

from metaopt.draws import Draws
from metaopt.kernels.backend import backend
from metaopt.optimizees import ConvNet, Layout, Optimizee, Recurrent, ResNet, Transformer

NETWORKS = {
    "convnet": (partial(ConvNet, filters=2, width=3, init_std=None), (3, 10, 9)),
    "resnet": (partial(ResNet, depth=8, width=2), (3, 6, 5)),
    "recurrent": (partial(Recurrent, width=3), (2, 29, 2)),
    "transformer": (partial(Transformer, width=6, heads=2), (4,)),
}


def test_the_convnet_is_the_papers():
    layout = Layout.of(ConvNet((3, 32, 32), 10))
    assert layout.size == 22_682
    kernels = [shape for name, shape in layout.shapes.items() if fnmatch(name, "conv*.weight")]
    assert kernels == [(16, 3, 5, 5), (16, 16, 5, 5), (16, 16, 5, 5)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_statistics_and_two_derivatives_agree(name, kernels, seeded_torch):
    network, shape = NETWORKS[name]
    inputs = torch.randint(5, (2, 3, *shape)) if name == "transformer" else torch.rand(2, 3, *shape).double()
    optimizee = Optimizee(network, shape, 5, "float32", inputs)
    optimizee.module.double()
    params = optimizee.initial_params(Draws.of(0, "start", range(4))).double()
    params = (params + 0.1 * torch.randn_like(params)).requires_grad_()
    buffers = {key: x.expand(4, *x.shape[1:]) for key, x in optimizee.initial_buffers().items()}

    def derivatives(outputs, weights):
        first = torch.autograd.grad(outputs.sin().sum(), weights, create_graph=True)
        return first, torch.autograd.grad(sum(x.square().sum() for x in first), weights)

    with backend(kernels):
        outputs, buffers = optimizee(params, buffers, inputs, train=True)
        scored, _ = optimizee(params, buffers, inputs, train=False)
    ours = derivatives(outputs, params)
    for row in range(4):
        plain = copy.deepcopy(optimizee.module).train()
        weights = [x for x in plain.parameters() if x.requires_grad]
        torch.nn.utils.vector_to_parameters(params[row].detach(), weights)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = plain(inputs[row // 2])
        torch.testing.assert_close(outputs[row], expected)
        for (actual,), parts in zip(ours, derivatives(expected, weights), strict=True):
            torch.testing.assert_close(actual[row], torch.cat([x.flatten() for x in parts]))
        torch.testing.assert_close(scored[row], plain.eval()(inputs[row // 2]))
