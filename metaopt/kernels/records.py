"""Memory in which steps leave their gates for the backward pass. It is reused, since fresh pages are slow."""

from functools import lru_cache

from torch import Tensor

from metaopt.kernels.backend import cpu_kernel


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
            self.append(cpu_kernel("lstm").blank_record(self.size))
        return self[-1]

    def __del__(self) -> None:
        self._spare.extend(self)
