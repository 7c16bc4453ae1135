"""The LSTM stack as rules call it: step by step, on a fused kernel where one applies.

Consecutive steps join a *window*, which keeps only their inputs and the state before the first. Going backward, each
step just hands in its cotangent. Autograd reaches the first step last, and that one replays the whole window.
Everything around the stack (weight decay, a forget gate, groups) is thus differentiated by autograd as usual.
On a CPU, steps that are small enough also keep a *record* of their gates, and are then not taken again.
"""

from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from metaopt.kernels import lstm_plain
from metaopt.kernels.backend import cpu_kernel, fusing, trusted
from metaopt.kernels.lstm_check import check
from metaopt.kernels.lstm_plain import StackShape
from metaopt.kernels.records import Records

MOST_RECORDED = 80_000_000  # Numbers, over all steps that one backward pass can reach.
FEWEST_RECORDS = 20  # Where fewer steps would fit, the time that they save is not worth the memory.


class LSTMStack(nn.Module):
    """LSTM layers and a linear head, with shared weights and a state for each coordinate.

    With `replay_share` below 1, the CPU kernel estimates the gradient, without bias, from that share of coordinates.
    Weights [rows, W] may stand in for the stack's own, as evolution strategies need.
    """

    def __init__(self, shape: StackShape, replay_share: float = 1.0) -> None:
        super().__init__()
        self.shape, self.replay_share = shape, replay_share
        self.weights = nn.Parameter(torch.zeros(sum(rows * columns for rows, columns in shape.matrix_shapes)))

    def matrices(self) -> list[Tensor]:
        """Writable views of each layer's weights, then the head's."""
        return self.shape.matrices(self.weights.detach())

    def initial_state(self, params: Tensor) -> Tensor:
        return params.new_zeros(()).expand(*params.shape, self.shape.state_size)

    def forward(self, inputs: Tensor, hidden: Tensor, overwrite: bool = False) -> tuple[Tensor, Tensor]:
        """A caller that will not read `hidden` again may let a kernel `overwrite` it, unless a replay starts there."""
        weights = self.weights
        kernel = _kernel_for(inputs, self.shape)
        if weights.ndim == 2 and (torch.is_grad_enabled() or not inputs.is_cpu):
            kernel = lstm_plain  # Of the kernels, only the CPU's step takes weights for each row.
        if kernel is lstm_plain:
            return kernel.step(weights, self.shape, inputs, hidden)
        if not torch.is_grad_enabled():
            return kernel.step(weights, self.shape, inputs, hidden, overwrite)
        previous: Any = hidden.grad_fn
        window = getattr(previous, "window", None)
        recorded = window.recorded if window else 0
        size = self._record_size(kernel, inputs, recorded)
        # An input that needs its cotangent cannot wait for the replay, so it opens a window of its own.
        if (
            window
            and window.weights is weights
            and previous.position == len(window.inputs)
            and (window.records.size if window.records else 0) == size
            and not inputs.requires_grad
        ):
            return _Step.apply(window, overwrite, None, inputs, hidden)
        window = _Window(kernel, weights, self.shape, self.replay_share, Records(size) if size else None, recorded)
        return _Step.apply(window, False, weights, inputs, hidden)

    def _record_size(self, kernel: ModuleType, inputs: Tensor, recorded: int) -> int:
        """0 if this step is to keep none. A replay of some tiles would leave most of it unread."""
        if not hasattr(kernel, "record_size") or (self.replay_share < 1 and not inputs.requires_grad):
            return 0
        size = kernel.record_size(self.shape, inputs.numel() // self.shape.inputs)
        return size if max(FEWEST_RECORDS * size, recorded + size) <= MOST_RECORDED else 0


def _kernel_for(inputs: Tensor, shape: StackShape) -> ModuleType:
    if not fusing() or inputs.dtype != torch.float32:
        return lstm_plain
    if inputs.is_cpu:
        return cpu_kernel("lstm")
    return _gpu_kernel(shape, inputs.device) if inputs.is_cuda else lstm_plain


@cache
def _gpu_kernel(shape: StackShape, device: torch.device) -> ModuleType:
    def checked() -> ModuleType:
        from metaopt.kernels import lstm_gpu

        check(lstm_gpu, shape, device)
        return lstm_gpu

    return trusted("The LSTM", checked) or lstm_plain


@dataclass
class _Window:
    kernel: ModuleType
    weights: Tensor
    shape: StackShape
    share: float
    records: Records | None
    recorded: int  # Numbers, in this window and those that lead up to it.
    inputs: list[Tensor] = field(default_factory=list)
    d_outputs: dict[int, Tensor] = field(default_factory=dict)
    d_hidden: Tensor | None = None

    def step(self, inputs: Tensor, hidden: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
        self.inputs.append(inputs.detach())
        if self.records is None:
            return self.kernel.step(self.weights, self.shape, inputs, hidden, overwrite)
        self.recorded += self.records.size
        return self.kernel.step(self.weights, self.shape, inputs, hidden, overwrite, self.records.add())

    def replay(self, hidden: Tensor, exact: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        first, d_hidden = self.inputs[0], self.d_hidden
        unused = first.new_zeros(self.shape.outputs, *first.shape[1:])
        d_outputs = [self.d_outputs.pop(t + 1, unused) for t in range(len(self.inputs))]
        self.d_hidden = None
        if exact and d_hidden is None:
            d_hidden = torch.zeros_like(hidden)
        share = self.share if d_hidden is None else 1.0
        records = [self.records] if self.records else []
        d_weights, d_inputs, d_hidden = self.kernel.replay(
            self.weights, self.shape, self.inputs, hidden, d_outputs, d_hidden, share, *records
        )
        return d_weights, d_inputs.view_as(first), d_hidden


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, window: _Window, overwrite: bool, weights: Any, inputs: Tensor, hidden: Tensor) -> Any:
        ctx.window, ctx.position = window, len(window.inputs) + 1
        ctx.set_materialize_grads(False)
        if weights is not None:
            ctx.save_for_backward(weights, hidden)
        return window.step(inputs, hidden, overwrite)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor | None, d_hidden: Tensor | None) -> Any:
        window = ctx.window
        if torch.is_grad_enabled():
            raise RuntimeError('The fused LSTM has no second derivative. Run it under metaopt.backend("reference").')
        if d_outputs is not None:
            window.d_outputs[ctx.position] = d_outputs
        if d_hidden is not None:
            if ctx.position < len(window.inputs):
                raise RuntimeError('An LSTM state was used twice. Run such a graph under metaopt.backend("reference").')
            window.d_hidden = d_hidden
        if ctx.position > 1:
            return None, None, None, None, None
        _, hidden = ctx.saved_tensors
        return None, None, *window.replay(hidden, exact=any(ctx.needs_input_grad[3:]))
