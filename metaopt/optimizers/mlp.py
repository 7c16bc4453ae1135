"""The per-parameter MLP: small_fc_lopt (Metz et al. 2022), with the outputs of Celo2 (Moudgil et al. 2026)."""

import math
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from metaopt.arguments import NonNegative
from metaopt.kernels import features
from metaopt.kernels.features_plain import (
    MOMENTUM,
    OF_LINES,
    OF_WEIGHTS,
    SIGNED,
    STILL,
    WEIGHT,
    Matrix,
    Network,
    Stepped,
)
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import plus_scaled, root
from metaopt.optimizers.base import Memory, Now, Rule, Scope, rule
from metaopt.optimizers.muon import orthogonalise

_DECAYS = 0.9, 0.99, 0.999, 0.999, 0.9, 0.99, 0.999  # Of g, of g², and of g² over rows and columns.
_TIME_SCALES = 1, 3, 10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000


@rule("mlp")
class PerParameterMLP(Rule):
    """(d, a) ← MLP(features of a weight), with two hidden layers of `width` units that all weights share.

    The 28 features are θ, g, and Adam's and Adafactor's averages and steps at learned decays, each normalised over its
    tensor. `time` adds 11 of the step count. A tensor counts as the matrix (outputs, rest), and a vector as one row.

    - `output="plain"`: θ ← θ − η·d·exp(0.001·a), as in small_fc_lopt.
    - `"normalised"`: θ ← θ − η·s·d/rms(d)/√columns. A tensor's step has a set size, so it cannot blow up.
    - `"orthogonalised"`: the same, after a matrix's d has passed through Muon's Newton-Schulz steps.

    s is learned for each tensor, from how far its momenta exceed those of pure noise, from the size of its weights and
    from its shape. It starts at 1, and is bounded. Celo2 has neither s nor √columns, and leaves η to be tuned.
    With `mirrored`, d = MLP(θ, g) − MLP(−θ, −g). Such a rule favours no direction, so its errors cannot pile up.
    A tensor that has had no gradient of late stays where it is.
    Untrained, the network passes on the momentum at 0.9, so meta-training starts from a rule that works.
    """

    lr: NonNegative = 1e-3
    width: Annotated[int, Field(ge=2, le=32)] = 4
    time: bool = True
    output: Literal["plain", "normalised", "orthogonalised"] = "plain"
    mirrored: bool = False

    couples: ClassVar[Scope] = "tensor"
    rowwise: ClassVar[bool] = True
    open_ended: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tunable = False
        inputs = OF_WEIGHTS + OF_LINES + self.time * len(_TIME_SCALES)
        first, second = (torch.randn(self.width, n + 1) / math.sqrt(n) for n in (inputs, self.width))
        head = torch.zeros(2 if self.output == "plain" else 1, self.width + 1)
        for unit, sign in enumerate([1] if self.mirrored else [1, -1]):  # x = relu(x) − relu(−x).
            first[unit], second[unit] = 0, 0
            first[unit, MOMENTUM], second[unit, unit], head[0, unit] = sign, 1, sign
        self.first, self.second, self.head = map(nn.Parameter, (first, second, head))
        self.log_rate_changes = nn.Parameter(torch.zeros(len(_DECAYS)))
        if self.output != "plain":
            self.sizing = nn.Parameter(torch.zeros(2, 6))  # For matrices, and for vectors.
        self.rates: Tensor
        self.time_scales: Tensor
        self.flips: Tensor
        self.output_scales: Tensor
        self.register_buffer("output_scales", torch.tensor([[1.0], [1e-3]]), persistent=False)
        flips = [-1.0 if feature in SIGNED else 1.0 for feature in range(OF_WEIGHTS + OF_LINES + 1)]
        self.register_buffer("flips", torch.tensor(flips), persistent=False)
        self.register_buffer("rates", 1 - torch.tensor(_DECAYS), persistent=False)
        self.register_buffer("time_scales", torch.tensor(_TIME_SCALES).float(), persistent=False)

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        memory = {}
        for index, (rows, columns) in enumerate(map(_as_matrix, layout.shapes.values())):
            memory[f"{index}/moments"] = params.new_zeros(len(params), 4, rows, columns)
            memory[f"{index}/lines"] = params.new_zeros(len(params), 3, rows + columns)
        return memory

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        layout, count, new, steps = now.before.layout, now.params.shape[0], Memory(), []
        rates, network = self._shared(now)
        alone = len(layout.sizes) == 1  # As `TorchOptimizer` gives it. A small tensor's time goes to torch's calls.
        flat = ([x] if alone else x.split_with_sizes(layout.sizes, 1) for x in (now.before.params, now.grad))
        for index, (shape, *parts) in enumerate(zip(layout.shapes.values(), *flat, strict=True)):
            params, grad = (x.reshape(count, *_as_matrix(shape)) for x in parts)
            matrix = Matrix(params, grad, memory[f"{index}/moments"], memory[f"{index}/lines"], rates)
            stepped = features.step(matrix, network, self.in_place)
            new |= {f"{index}/moments": stepped.moments, f"{index}/lines": stepped.lines}
            steps.append(self._step(stepped, rates, is_vector=len(shape) < 2).flatten(1))
        step = steps[0] if alone else torch.cat(steps, 1)
        return plus_scaled(now.params, -now.lr, step, self.in_place), new

    def _shared(self, now: Now) -> tuple[Tensor, Network]:
        """The rates and the network. `TorchOptimizer` makes a view for each step, and calls it for each tensor."""
        t = (now.plain_t if self.time else 0) if self.in_place else None
        kept = vars(self).setdefault("_kept", {}) if isinstance(t, int) else {}
        if (key := (t, now.params.shape[0])) not in kept:
            kept.clear()
            rates = (self.rates * (3 * self.log_rate_changes).exp()).clamp(max=1).expand(len(now.params), -1)
            kept[key] = rates, self._network(now)
        return kept[key]

    def _network(self, now: Now) -> Network:
        layers = self.first, self.second, self.head * self.output_scales if self.output == "plain" else self.head
        first, second, head = (x.expand(now.params.shape[0], -1, -1) for x in layers)
        if self.time:  # All weights share these features, so they only move the bias.
            first, of_time, bias = first.split([OF_WEIGHTS + OF_LINES, len(_TIME_SCALES), 1], 2)
            times = ((now.t - 1) / self.time_scales - 1).tanh()
            first = torch.cat([first, torch.baddbmm(bias, of_time, times[:, :, None])], 2)
        return self._with_mirror(first, second, head) if self.mirrored else Network(first, second, head)

    def _with_mirror(self, first: Tensor, second: Tensor, head: Tensor) -> Network:
        """One network of twice the width. Its halves are subtracted for d, and added for a."""
        (second, bias), (d, a) = second.split(self.width, 2), (head[:, :1, :-1], head[:, 1:, :-1])
        none = torch.zeros_like(second)
        second = torch.cat([torch.cat([second, none, bias], 2), torch.cat([none, second, bias], 2)], 1)
        head = torch.cat([torch.cat([d, -d, 0 * head[:, :1, -1:]], 2), torch.cat([a, a, head[:, 1:, -1:]], 2)], 1)
        return Network(torch.cat([first, first * self.flips], 1), second, head)

    def _step(self, stepped: Stepped, rates: Tensor, is_vector: bool) -> Tensor:
        d = stepped.outputs
        if self.output == "plain":
            return d
        if self.output == "orthogonalised" and not is_vector:
            d = orthogonalise(d)
        size = self._size(stepped, rates, is_vector) * math.sqrt(d.shape[1])
        return d * (size / root(d.square().sum((1, 2), keepdim=True) + 1e-12))

    def _size(self, stepped: Stepped, rates: Tensor, is_vector: bool) -> Tensor:
        """s, as [rows, 1, 1]. Gradients that are pure noise leave a momentum with rate/2 of their mean square."""
        rows, columns = stepped.outputs.shape[1:]
        momenta, weights = stepped.mean_squares[:, MOMENTUM : MOMENTUM + 2], stepped.mean_squares[:, WEIGHT]
        drift = _contrast(momenta, stepped.recent * rates[:, :2] / 2 + STILL)
        weight = _contrast(weights, 1.0 if is_vector else 1 / columns)
        fast, slow, heavy, wide, tall, base = self.sizing[..., int(is_vector), :].unbind(-1)
        aspect = 0 if is_vector else math.tanh(math.log(columns / rows) / 3)
        exponent = (
            base
            + fast * drift[:, 0]
            + slow * drift[:, 1]
            + heavy * weight
            + abs(aspect) * (wide if aspect > 0 else tall)
        )
        return (2 * exponent).exp()[:, None, None]


def _contrast(x: Tensor, y: Tensor | float) -> Tensor:
    """tanh(½·ln(x/y)): a ratio as a number between −1 and 1."""
    return (x - y) / (x + y)


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))
