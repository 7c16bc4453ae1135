"""A small causal Transformer."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from metaopt.arguments import Count, checked
from metaopt.errors import UserError
from metaopt.optimizees.as_built import finish
from metaopt.optimizees.rows import Rows


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.qkv, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    """`depth` pre-norm blocks over learned positions. It reads tokens below `outputs`, and predicts each next one."""

    @checked
    def __init__(
        self, input_shape: tuple[Count, ...], outputs: Count, width: Count = 48, depth: Count = 2, heads: Count = 4
    ) -> None:
        super().__init__()
        if len(input_shape) != 1:
            raise UserError("A Transformer reads sequences of tokens. Use task=text, or choose another optimizee.")
        if width % heads:
            raise UserError(f"{heads} heads cannot share a width of {width}. Make optimizee.width a multiple of them.")
        self.heads = heads
        self.token_embedding = nn.Embedding(outputs, width)
        self.position_embedding = nn.Embedding(input_shape[0], width)
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, outputs)
        finish(self)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.token_embedding(inputs) + self.position_embedding.weight)))

    def forward_rows(
        self, weights: dict[str, Tensor], buffers: dict[str, Tensor], inputs: Tensor, train: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """See `Optimizee`. Attention is written out, since torch's fused kernels have no second derivative."""
        rows, table = Rows(self, weights, buffers, train), weights["token_embedding.weight"]
        problems, batch, context = inputs.shape
        starts = torch.arange(0, table.shape[:2].numel(), table.shape[1], device=table.device)
        numbers = (inputs[:, None] + starts.view(problems, -1, 1, 1)).flatten(0, 1)
        x = functional.embedding(numbers, table.flatten(0, 1)) + weights["position_embedding.weight"][:, None]
        x, future = x.flatten(1, 2), x.new_full((context, context), -math.inf).triu(1)
        for block in (f"blocks.{index}" for index in range(len(self.blocks))):
            qkv = rows.linear(f"{block}.qkv", rows.layer_norm(f"{block}.norm1", x))
            query, key, value = (
                qkv.view(rows.count * batch, context, 3, self.heads, -1).permute(2, 0, 3, 1, 4).flatten(1, 2)
            )
            attention = torch.baddbmm(future, query, key.mT, alpha=query.shape[2] ** -0.5).softmax(2)
            attended = attention.bmm(value).unflatten(0, (-1, self.heads)).transpose(1, 2).reshape(x.shape)
            x = x + rows.linear(f"{block}.mix", attended)
            hidden = functional.gelu(rows.linear(f"{block}.up", rows.layer_norm(f"{block}.norm2", x)))
            x = x + rows.linear(f"{block}.down", hidden)
        outputs, buffers = rows.head(rows.layer_norm("norm", x))
        return outputs.unflatten(1, (batch, context)), buffers
