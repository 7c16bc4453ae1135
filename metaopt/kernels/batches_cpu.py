"""A batch of images drawn, gathered and scaled in one call on a CPU. torch takes two dozen, each with a cold cache."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from metaopt.draws import GOLDEN, Draws, mix
from metaopt.kernels import simd
from metaopt.kernels.simd import Array, parallel

_mix = simd.inlined(mix)


@parallel
def _gather(keys: Array, images: Array, labels: Array, pixels: Array, answers: Array) -> None:
    size = answers.shape[1]
    for job in prange(answers.size):
        problem, place = divmod(np.intp(job), size)
        number = _mix(keys[problem] + place * GOLDEN) % len(labels)
        answers[problem, place], source, target = labels[number], images[number], pixels[job]
        for at in range(len(target)):
            target[at] = np.float32(source[at]) * np.float32(1 / 255)


def drawn(draws: Draws, size: int, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The examples numbered `draws.integers(len(labels), size)`, with pixels in [0, 1] and channels first."""
    keys, source = draws.keys.numpy(), images.numpy()
    pixels = torch.empty(len(keys) * size, source[0].size, dtype=torch.float32, device="cpu").numpy()
    answers = np.empty((len(keys), size), np.int64)
    simd.threads()
    _gather(keys, source.reshape(len(source), -1), labels.numpy(), pixels, answers)
    pixels = pixels.reshape(*answers.shape, *source.shape[1:]).transpose(0, 1, 4, 2, 3)
    return torch.from_numpy(pixels), torch.from_numpy(answers)
