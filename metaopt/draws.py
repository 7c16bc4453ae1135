"""Random numbers that depend only on the seed, their purpose, the problem and the step.

Each is a hash (SplitMix64) of those, so there is no generator state to save, and every device draws the same.
"""

import hashlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FEW = 2**13  # numpy's calls cost a third of torch's, but larger arrays of its own would fragment the heap.


def key_of(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


def mix(x: Any) -> Any:
    """For int64 tensors or arrays."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor  # The mask makes the signed shift a logical one.
    return x ^ ((x >> 31) & (2**33 - 1))


def _counted(numbers: range, rows: int, device: torch.device) -> Any:
    """Their multiples of GOLDEN, as an array if that many `rows` of them are few."""
    bounds = numbers.start, numbers.stop, numbers.step
    few = device.type == "cpu" and rows * len(numbers) <= _FEW
    return (np.arange(*bounds, dtype=np.int64) if few else torch.arange(*bounds, device=device)) * GOLDEN


@dataclass(frozen=True)
class Draws:
    """A source of random tensors [problems, ...], with one key a problem."""

    keys: Tensor

    @classmethod
    def of(cls, seed: int, purpose: str, problems: range, device: torch.device | str = "cpu") -> "Draws":
        return cls(torch.as_tensor(mix(_counted(problems, 1, torch.device(device)) + key_of(seed, purpose))))

    def __len__(self) -> int:
        return len(self.keys)

    def fork(self, *purpose: object) -> "Draws":
        """An independent source. The same purpose always gives the same one."""
        return Draws(self.keys + key_of(*purpose))

    def _bits(self, shape: tuple[int, ...]) -> Tensor:
        keys, counters = self.keys, _counted(range(math.prod(shape)), len(self), self.keys.device)
        own = keys if isinstance(counters, Tensor) else keys.numpy()
        return torch.as_tensor(mix(own[:, None] + counters).reshape(len(keys), *shape))

    def integers(self, high: int | Tensor, *shape: int) -> Tensor:
        return self._bits(shape) % high

    def distinct(self, high: int, count: int) -> Tensor:
        """`count` different integers below `high`, in random order."""
        return self._bits((high,)).topk(count).indices

    def uniform(self, *shape: int) -> Tensor:
        """In (0, 1), ends excluded."""
        return ((self._bits(shape) & (2**23 - 1)).float() + 0.5) * 2**-23

    def normal(self, *shape: int) -> Tensor:
        return (2 * self.uniform(*shape) - 1).erfinv() * math.sqrt(2)


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def seeded(key: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's global generators, which users' modules draw from, and restores them afterwards."""
    with forked_generators(device):
        torch.default_generator.manual_seed(key)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(key)
        yield
