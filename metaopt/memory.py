"""Refuses work that cannot fit in memory, before the system has to kill it."""

import psutil
import torch

from metaopt.errors import UserError


def check_fits(what: str, needed: int, device: torch.device, remedy: str) -> None:
    """`needed` is a lower bound in bytes, so nothing that could run is refused."""
    total = capacity(device)
    if needed > total:
        raise UserError(
            f"{what} needs at least {needed / 2**30:,.1f} GiB of memory, and the {device.type} device has "
            f"{total / 2**30:,.1f} GiB. {remedy}"
        )


def capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total
