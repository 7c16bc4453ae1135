"""The LSTM optimizer with global averaging cells, from the appendix of Andrychowicz et al. 2016."""

from typing import ClassVar

from torch import Tensor

from metaopt.arguments import Whole
from metaopt.errors import UserError
from metaopt.kernels import lstm_plain
from metaopt.optimizers.arithmetic import plus_scaled
from metaopt.optimizers.base import Memory, Now, Scope, rule
from metaopt.optimizers.coordinatewise_lstm import LogRange, Recurrent, preprocess


@rule("lstm_gac")
class GlobalAveragingLSTM(Recurrent):
    """The Coordinatewise LSTM, but in each layer `averaged` units put out their mean over all of a problem's weights.

    A weight can then know something of the others, such as the gradient's length, which is enough to clip it. Since
    the weights are coupled, the rule runs in plain PyTorch and not on the fused kernel.
    """

    p: LogRange | None = 10.0
    averaged: Whole = 5

    couples: ClassVar[Scope] = "model"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.averaged > self.width:
            raise UserError(f"{self.name} cannot average {self.averaged} of {self.width} units. Lower `averaged`.")
        self.wire(inputs=1 if self.p is None else 2)

    def wire(self, inputs: int) -> None:
        """Builds the LSTM, given how many inputs the gradient fills."""
        self.build(inputs)

    def control(self, inputs: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        return lstm_plain.step(self.lstm.weights, self.lstm.shape, inputs, memory["hidden"], self.averaged)

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        output, hidden = self.control(preprocess(now.grad, self.p), memory)
        return plus_scaled(now.params, now.lr * self.scale, output.squeeze(0)), {"hidden": hidden}
