"""The fused loss and gradient of an MLP, as a function that autograd can differentiate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ACTIVATIONS = "sigmoid", "tanh", "relu"  # The kernel numbers them in this order.
Derivative = Callable[[Tensor], tuple[Tensor, Tensor]]


class FusedGradient(torch.autograd.Function):
    """`kernel` is the `mlp_cpu.Derivatives` at `params`. `plain` gives the same by autograd, for third derivatives."""

    @staticmethod
    def forward(ctx: Any, params: Tensor, kernel: Any, plain: Derivative) -> tuple[Tensor, Tensor]:
        loss, grad = kernel.gradient()
        ctx.kernel, ctx.plain = kernel, plain
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(params, grad)
        return loss, grad

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor | None, d_grad: Tensor | None) -> Any:
        params, grad = ctx.saved_tensors
        terms = [] if d_loss is None else [d_loss[:, None] * grad]
        if d_grad is not None and torch.is_grad_enabled():
            terms += torch.autograd.grad(ctx.plain(params)[1], params, d_grad, create_graph=True)
        elif d_grad is not None:
            terms.append(ctx.kernel.hessian_times(d_grad))
        return sum(terms[1:], terms[0]) if terms else None, None, None
