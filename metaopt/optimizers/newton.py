"""Newton's method."""

from typing import ClassVar

import torch
from torch import Tensor

from metaopt.arguments import NonNegative
from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import plus_scaled
from metaopt.optimizers.base import Memory, Now, Rule, Scope, rule

MOST_WEIGHTS = 2000


@rule("newton")
class Newton(Rule):
    """Damped Newton: θ ← θ − η·(H + δ·I)⁻¹·g, with H the matrix of second derivatives.

    Dividing by the curvature solves a convex quadratic in one step, at a cost of O(P³). Where H + δ·I is not positive
    definite the step would climb, so δ grows tenfold, from at least 1e-8, until it is.
    """

    lr: NonNegative = 1.0
    damping: NonNegative = 0.0

    couples: ClassVar[Scope] = "model"

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        if layout.size > MOST_WEIGHTS:
            raise UserError(
                f"newton takes at most {MOST_WEIGHTS:,} weights, and this model has {layout.size:,}. "
                "Use a smaller model, or torch.optim.LBFGS."
            )
        return {}

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        if now.hessian is None:
            raise UserError("newton needs second derivatives. Call loss.backward(create_graph=True) before step().")
        hessian = now.hessian()
        identity = torch.eye(hessian.shape[1], dtype=hessian.dtype, device=hessian.device)
        damping = self.damping + torch.zeros_like(now.params[:, :1])
        while True:
            factor, failed = torch.linalg.cholesky_ex(hessian + (damping + self.l2)[..., None] * identity)
            retry = (failed > 0) & hessian.isfinite().all((1, 2)) & damping[:, 0].isfinite()
            if not retry.any():
                break
            damping = torch.where(retry[:, None], (10 * damping).clamp(min=1e-8), damping)
        return plus_scaled(now.params, -now.lr, torch.cholesky_solve(now.grad[..., None], factor)[..., 0]), memory
