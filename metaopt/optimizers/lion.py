"""Lion."""

from torch import Tensor

from metaopt.arguments import Decay, NonNegative
from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import ema, plus_scaled, zeros
from metaopt.optimizers.base import Memory, Now, Rule, rule


@rule("lion")
class Lion(Rule):
    """Chen et al. 2023: θ ← θ − η·sign(β1·m + (1 − β1)·g); then m ← β2·m + (1 − β2)·g.

    Every weight moves by exactly η, so it wants a rate 3 to 10 times below AdamW's, and as much more weight decay.
    It keeps half of Adam's memory. torch.optim does not have it.
    """

    lr: NonNegative = 1e-4
    beta1: Decay = 0.9
    beta2: Decay = 0.99

    no_derivative = "its step is a sign, whose derivative is zero"

    def __post_init__(self) -> None:
        super().__post_init__()
        if unlearnable := set(self.learn) - {"lr", "weight_decay"}:
            raise UserError(f"lion cannot learn {min(unlearnable)}: {self.no_derivative}. Learn lr or weight_decay.")

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return zeros(params, "m")

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        direction = ema(memory["m"], now.grad, self.beta1).sign()
        return plus_scaled(now.params, -now.lr, direction), {"m": ema(memory["m"], now.grad, self.beta2)}
