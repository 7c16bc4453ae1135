"""Rectified Adam."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from metaopt.arguments import Decay, NonNegative
from metaopt.optimizers.adam import Moments
from metaopt.optimizers.arithmetic import filled, plus_ratio, root_plus
from metaopt.optimizers.base import Memory, Now, rule


@rule("radam")
class RAdam(Moments):
    """Liu et al. 2020: θ ← θ − η·r·m̂/√v̂ once ρ_t passes the threshold, and θ ← θ − η·m̂ before.

    ρ_t = ρ∞ − 2t·β2^t/(1 − β2^t), with ρ∞ = 2/(1 − β2) − 1, counts the gradients that v has really seen. While they
    are few, 1/√v̂ is noisy. r = √[(ρ_t − 4)(ρ_t − 2)·ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)·ρ_t)] shrinks the step to match: a warmup
    that needs no tuning. The threshold is 4 in the paper and 5 in torch, which also adds ε to the uncorrected √v.
    """

    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: NonNegative = 1e-8
    threshold: Annotated[float, Field(ge=4)] = 5.0

    thresholds = ("threshold",)

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        m, v = self.moments(now.grad, memory)
        t = now.t
        gathered, limit = filled(self.beta2, t), 2 / (1 - self.beta2) - 1 + torch.zeros_like(t)
        seen = limit - 2 * t * (1 - gathered) / gathered
        adaptive = seen > self.threshold
        # Where the other branch is taken, harmless values keep NaN out of the derivative.
        seen, limit = seen.where(adaptive, 5), limit.where(adaptive, 5)
        rectifier = ((seen - 4) * (seen - 2) * limit / ((limit - 4) * (limit - 2) * seen) * gathered).sqrt()
        size = torch.addcmul((~adaptive).to(v.dtype), adaptive / rectifier, root_plus(v, self.eps))
        lr = now.lr / filled(self.beta1, now.plain_t)
        return plus_ratio(now.params, -lr, m, size, self.in_place), {"m": m, "v": v}
