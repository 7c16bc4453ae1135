"""Data parallelism under `torchrun`. Without a process group there is one rank, and these do nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from metaopt.errors import UserError


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def index() -> int:
    return distributed.get_rank() if count() > 1 else 0


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Joins the group that `torchrun` describes, and yields this rank's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= torch.cuda.device_count():
            raise UserError(
                f"Each process needs a GPU of its own, and PyTorch finds {torch.cuda.device_count()}. "
                "Lower --nproc-per-node, or use device=cpu."
            )
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def average(tensors: list[Tensor]) -> None:
    """In place, in one message."""
    if count() > 1 and tensors:
        flat = torch.cat([x.flatten() for x in tensors])
        distributed.all_reduce(flat)
        for x, part in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
            x.copy_(part.view_as(x) / count())


def gather[T](value: T) -> list[T]:
    """Every rank's value."""
    values: list[Any] = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value)
    return values
