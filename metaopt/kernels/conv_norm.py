"""Batch norm → ReLU → max-pooling of maps [images, channels, height, width], plainly and as one fused function.

With x̂ = r·(x − μ), the output is P(γ·x̂ + β), where P keeps the values that the ReLU and the pooling choose. Let u be Pᵀ
of its cotangent, and let [v] = v − mean(v) − mean(v·x̂)·x̂ in each channel, or just v if μ and r are not the batch's.
The gradients in x, γ and β are γ·r·[u], Σ u·x̂ and Σ u. If they have the cotangents a, a_γ and a_β, then

    the output's cotangent gets   P(γ·r·[a] + a_γ·x̂ + a_β)
    γ gets                        r·Σ u·[a]
    x gets                        r·a_γ·[u] − γ·r²·(mean(u·[a])·x̂ + mean(u·x̂)·[a] + mean(a·x̂)·[u])

Each is a sum of a few maps, with coefficients that follow from a few sums.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from metaopt.kernels import conv_norm_cpu as loops
from metaopt.kernels import simd
from metaopt.kernels.conv_simd import as_array
from metaopt.kernels.simd import Array

Moments = tuple[Tensor, Tensor]  # The mean and the variance.
_quietly = np.errstate(all="ignore")  # A row may diverge, which is no cause for a warning.


def folded(gain: Tensor, offset: Tensor, moments: Moments, eps: float) -> tuple[Tensor, Tensor]:
    """Batch norm as a scale and a shift."""
    scale = gain * (moments[1] + eps).rsqrt()
    return scale, torch.addcmul(offset, moments[0], scale, value=-1)


def plain(maps: Tensor, gain: Tensor, offset: Tensor, pool: bool, eps: float | None) -> tuple[Tensor, ...]:
    """The output, and the moments in the gain's shape. With no `eps`, the maps are only scaled and shifted."""
    precise = maps.to(gain.dtype)
    moments: Any = ()
    if eps is not None:
        mean = precise.mean((0, 2, 3), keepdim=True)
        moments = mean.view_as(gain), (precise - mean).square().mean((0, 2, 3)).view_as(gain)
        gain, offset = folded(gain, offset, moments, eps)
    out = torch.addcmul(offset.reshape(-1, 1, 1), precise, gain.reshape(-1, 1, 1)).to(maps.dtype).relu_()
    return functional.max_pool2d(out, 2) if pool else out, *moments


def fused(maps: Tensor, gain: Tensor, offset: Tensor, pool: bool, eps: float | None) -> tuple[Tensor, ...]:
    """As `plain`, on a CPU and for whole vectors of channels. The moments have no derivative."""
    images, channels, height, width = maps.shape
    choices = np.empty((images, height >> pool, width >> pool, channels), np.uint8)
    run = _Pass(choices, int(pool), eps, np.array([[0], [1]], np.float32).repeat(channels, 1))
    simd.threads()
    out = _Forward.apply(run, maps, gain, offset)
    return (out,) if eps is None else (out, *map(torch.from_numpy, run.moments.reshape(2, *gain.shape)))


def _pixels(maps: Tensor) -> Array:
    return as_array(maps.permute(0, 2, 3, 1))


def _empty(shape: tuple[int, ...], like: Tensor) -> tuple[Tensor, Array]:
    """New maps with their channels last, and their pixels."""
    pixels = torch.empty(shape, dtype=like.dtype)
    return pixels.permute(0, 3, 1, 2), as_array(pixels)


@dataclass
class _Pass:
    """What the forward pass settles."""

    choices: Array
    pool: int
    eps: float | None
    standard: Array  # μ and r.
    moments: Array = None
    share: float = 0  # One pixel's, in the batch's statistics. It turns a sum into a mean.

    def sums(self, x: Array, pooled: Array, a: Array) -> Array:
        """Of a, a·x̂ and a·u. An empty a stands for u."""
        return loops.sums(x, self.standard, pooled, self.choices, a, self.pool)

    def terms(self, constant: Array, of_standard: Array, *others: Array) -> Array:
        """Coefficients of 1, x̂ and other maps, as those of 1, x and the others."""
        mean, r = self.standard
        return np.array([constant - mean * r * of_standard, r * of_standard, *others], np.float32)


class _Forward(torch.autograd.Function):
    @staticmethod
    @_quietly
    def forward(ctx: Any, run: _Pass, maps: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
        ctx.run = run
        ctx.save_for_backward(maps, gain, offset)
        x, (out, pooled) = _pixels(maps), _empty(run.choices.shape, maps)
        if run.eps is not None:
            run.share = x.shape[3] / x.size
            mean, square, _ = run.share * run.sums(x, x[:0], x)
            run.moments = np.array([mean, np.maximum(square - mean * mean, 0)], np.float32)
            run.standard[:] = mean, 1 / np.sqrt(run.moments[1] + run.eps)
        terms = run.terms(as_array(offset).ravel(), as_array(gain).ravel())
        loops.pick(x, terms, x[:0], run.choices, pooled, run.pool, True)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_Backward.apply(ctx.run, d_out, *ctx.saved_tensors)


class _Backward(torch.autograd.Function):
    @staticmethod
    @_quietly
    def forward(ctx: Any, run: _Pass, d_out: Tensor, maps: Tensor, gain: Tensor, offset: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(d_out, maps, gain, offset)
        x, pooled = _pixels(maps), _pixels(d_out)
        ctx.run, ctx.sums = run, run.sums(x, pooled, x[:0])
        (m_u, m_ux, _), scale = run.share * ctx.sums, as_array(gain).ravel() * run.standard[1]
        d_maps, pixels = _empty(x.shape, maps)
        loops.combine(x, run.terms(-scale * m_u, -scale * m_ux, scale), pooled, run.choices, x[:0], pixels, run.pool)
        return d_maps, _like(gain, ctx.sums[1]), _like(gain, ctx.sums[0])

    @staticmethod
    @_quietly
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        run, (d_out, maps, gain, _) = ctx.run, ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *_by_autograd(run, ctx.saved_tensors, cotangents)
        x, pooled, a = map(_pixels, (maps, d_out, cotangents[0]))
        gamma, a_gamma, a_beta = (as_array(v).ravel() for v in (gain, *cotangents[1:]))
        sums, r = run.sums(x, pooled, a), run.standard[1]
        (m_u, m_ux, _), (m_a, m_ax, _) = run.share * ctx.sums, run.share * sums
        overlap, scale = sums[2] - m_a * ctx.sums[0] - m_ax * ctx.sums[1], gamma * r
        (to_out, picked), (to_maps, pixels) = _empty(pooled.shape, d_out), _empty(x.shape, maps)
        terms = run.terms(a_beta - scale * m_a, a_gamma - scale * m_ax, scale)
        loops.pick(x, terms, a, run.choices, picked, run.pool, False)
        of_u, of_a = r * (a_gamma - scale * m_ax), -r * scale * m_ux
        of_standard = -r * scale * run.share * overlap - of_u * m_ux - of_a * m_ax
        terms = run.terms(-of_u * m_u - of_a * m_a, of_standard, of_u, of_a)
        loops.combine(x, terms, pooled, run.choices, a, pixels, run.pool)
        return None, to_out, to_maps, _like(gain, r * overlap), None


def _like(gain: Tensor, values: Array) -> Tensor:
    return torch.from_numpy(values.astype(np.float32).reshape(gain.shape))


def _by_autograd(run: _Pass, saved: tuple[Tensor, ...], cotangents: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """For third derivatives. The views hide from autograd that the saved tensors depend on each other."""
    d_out, maps, gain, offset = inputs = [x.view_as(x).requires_grad_() for x in saved]
    out = plain(maps, gain, offset, bool(run.pool), run.eps)[0]
    first = torch.autograd.grad(out, inputs[1:], d_out, create_graph=True)
    return torch.autograd.grad(first, inputs, cotangents, create_graph=True, materialize_grads=True)
