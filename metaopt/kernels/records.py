"""Memory in which steps leave their gates for the backward pass. It is reused, since fresh pages are slow."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_LINE = 16  # Numbers in a cache line.


@lru_cache(maxsize=2)
def _spare(size: int) -> list[Tensor]:
    return []


class Records(list[Tensor]):
    """Blocks of `size` numbers, which go to later steps once this list is dropped."""

    def __init__(self, size: int) -> None:
        self.size, self._spare = size, _spare(size)

    def add(self) -> Tensor:
        try:
            self.append(self._spare.pop())
        except IndexError:
            block = np.empty(self.size + _LINE, np.float32)  # Unlike torch, numpy asks for huge pages.
            self.append(torch.from_numpy(block[-(block.ctypes.data // 4) % _LINE :]))
        return self[-1]

    def __del__(self) -> None:
        self._spare.extend(self)
