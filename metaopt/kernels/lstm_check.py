"""Holds an LSTM kernel to the plain definition, on the device at hand."""

from types import ModuleType

import torch
from torch import Tensor

from metaopt.kernels import lstm_plain
from metaopt.kernels.backend import check_close
from metaopt.kernels.lstm_plain import StackShape


@torch.inference_mode(False)
@torch.enable_grad()
def check(kernel: ModuleType, shape: StackShape, device: torch.device, steps: int = 3, count: int = 70) -> None:
    """Raises unless a step and a replay agree with the plain definition, in float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)

    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=torch.float64, device="cpu")

    def sent(x: Tensor) -> Tensor:
        return x.detach().to(device, torch.float32)

    weights = (draw(sum(rows * columns for rows, columns in shape.matrix_shapes)) / shape.width**0.5).requires_grad_()
    inputs, d_outputs = draw(steps, shape.inputs, 1, count).requires_grad_(), draw(steps, shape.outputs, 1, count)
    hidden, d_hidden = draw(1, count, shape.state_size).requires_grad_(), draw(1, count, shape.state_size)
    outputs, states = [], [hidden]
    for x in inputs:
        output, state = lstm_plain.step(weights, shape, x, states[-1])
        outputs.append(output)
        states.append(state)
    d_weights, d_inputs, d_start = torch.autograd.grad(
        [*outputs, states[-1]], [weights, inputs, hidden], [*d_outputs, d_hidden]
    )
    stepped = kernel.step(sent(weights), shape, sent(inputs[0]), sent(hidden))
    recorded = [*sent(inputs[:, :, 0])], sent(hidden), [*sent(d_outputs[:, :, 0])], sent(d_hidden)
    replayed = kernel.replay(sent(weights), shape, *recorded, 1)
    expected = outputs[0], states[1], d_weights, d_inputs[0, :, 0], d_start
    check_close([*stepped, *replayed], expected)
