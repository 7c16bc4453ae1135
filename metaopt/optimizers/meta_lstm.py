"""The Meta-Learner LSTM of Ravi & Larochelle 2017."""

from typing import ClassVar, cast

import torch
from torch import Tensor

from metaopt.arguments import Count, NonNegative, Positive, checked_fields
from metaopt.errors import UserError
from metaopt.kernels.lstm import LSTMStack
from metaopt.kernels.lstm_plain import StackShape
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import plus_scaled
from metaopt.optimizers.base import Memory, Now, Rule, State, rule
from metaopt.optimizers.coordinatewise_lstm import log_and_sign
from metaopt.optimizers.grouped import Partitioned


@checked_fields
class _Gated(Rule):
    """The arguments that the method shares with its cells."""

    lr: NonNegative = 1.0
    width: Count = 20
    p: Positive = 10.0
    grad_scale: Positive = 1.0
    forget_gate: bool = True
    forget_bias: tuple[float, float] = (4.0, 5.0)
    input_bias: tuple[float, float] = (-5.0, -4.0)

    thresholds: ClassVar[tuple[str, ...]] = ("p", "grad_scale")


@rule("gated_descent")
class GatedDescent(_Gated):
    """An LSTM cell whose state is the learner's weight: θ ← σ(F)·θ − σ(I)·g.

        h = LSTM(preprocess(loss), preprocess(g), h)
        F ← w_F·[h, θ, F] + b_F        I ← w_I·[h, θ, I] + b_I

    With σ(F) = 1 and σ(I) constant this is SGD. The forget gate can add weight decay, and the input gate is a learning
    rate for each weight and step. Biases start uniform in the given ranges, and other weights in ±0.01.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lstm = LSTMStack(StackShape(inputs=4, width=self.width, layers=1, outputs=2))
        self.from_weight = torch.nn.Parameter(torch.empty(2, 1, 1).uniform_(-0.01, 0.01))
        self.from_gate = torch.nn.Parameter(torch.empty(2, 1, 1).uniform_(-0.01, 0.01))
        self.lstm.weights.detach().uniform_(-0.01, 0.01)
        for bias, bounds in zip(self.lstm.matrices()[-1][:, -1], (self.forget_bias, self.input_bias), strict=True):
            bias.uniform_(*sorted(bounds))

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return {"hidden": self.lstm.initial_state(params), "gates": params.new_zeros(*params.shape, 2)}

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        if now.loss is None:
            raise UserError("meta_lstm reads the loss. Call step(closure) with a closure that returns it.")
        grad = now.grad * self.grad_scale
        inputs = torch.broadcast_tensors(*log_and_sign(now.loss[:, None], self.p), *log_and_sign(grad, self.p))
        gates, hidden = self.lstm(torch.stack(inputs), memory["hidden"])
        gates = gates.addcmul(self.from_weight, now.params).addcmul(self.from_gate, memory["gates"].movedim(-1, 0))
        forget, rate = gates.sigmoid()
        kept = forget * now.params if self.forget_gate else now.params
        return plus_scaled(kept, -now.lr, rate * grad), {"hidden": hidden, "gates": gates.movedim(0, -1)}

    def trace(self, state: State) -> dict[str, Tensor]:
        forget, rate = state.memory["gates"].sigmoid().unbind(-1)
        gates = {"forget_gate": forget if self.forget_gate else torch.ones_like(forget), "input_gate": rate}
        return {
            f"{gate}/{layer}": state.layout.select(names).flatten(state.layout.unflatten(values)).mean(1)
            for gate, values in gates.items()
            for layer, names in state.layout.layers.items()
        }


@rule("meta_lstm")
class MetaLSTM(_Gated, Partitioned):
    """`GatedDescent` for the whole learner or, with `per_layer`, one for each of its layers.

    With a learned start, this is the paper's method. Its code divides the mean gradient by the support batch once
    more, which is `grad_scale`. `forget_gate=False` fixes that gate at 1.
    """

    per_layer: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tunable = False
        self.cells = torch.nn.ModuleDict({} if self.per_layer else {"all": self._cell()})

    def bind(self, layout: Layout) -> None:
        if not self.cells:
            self.cells.update({_label(layer): self._cell() for layer in layout.layers})

    def parts(self, layout: Layout) -> dict[str, tuple[Rule, list[str]]]:
        groups = layout.layers if self.per_layer else {"": list(layout.shapes)}
        labelled = {_label(layer) if self.per_layer else "all": names for layer, names in groups.items()}
        if set(labelled) != set(self.cells):
            raise UserError("This meta_lstm has a rule for each layer of another network. Use it on that network.")
        return {label: (cast(Rule, self.cells[label]), names) for label, names in labelled.items()}

    def _cell(self) -> GatedDescent:
        shared = _Gated.__annotations__.keys() - Rule.__annotations__.keys()
        return GatedDescent(**{name: getattr(self, name) for name in shared})


def _label(layer: str) -> str:
    return "for_" + layer.replace(".", "_")
