"""One copy of an optimizee's weights and buffers, as a part of what is meta-learned."""

from torch import Tensor, nn

from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.optimizee import Buffers


class Weights(nn.Module):
    def __init__(self, params: Tensor, buffers: Buffers, learned: bool = True) -> None:
        super().__init__()
        self.params = nn.Parameter(params.detach().clone(), learned)  # [1, P]
        for name, value in buffers.items():
            self.register_buffer(name.replace(".", "/"), value.clone())

    @property
    def statistics(self) -> Buffers:
        return {name.replace("/", "."): value for name, value in self.named_buffers()}

    def check_fits(self, layout: Layout) -> None:
        if self.params.shape[1] != layout.size:
            raise UserError(
                f"This model has learned {self.params.shape[1]:,} weights of a network, and this task's has "
                f"{layout.size:,}. Use the network that it was trained on, or make a new model."
            )

    def keep(self, buffers: Buffers) -> None:
        for name, value in self.statistics.items():
            value.copy_(buffers[name].detach())
