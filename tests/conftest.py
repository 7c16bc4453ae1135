import gzip
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from metaopt.data.cache import ClassImages
from metaopt.optimizees import Conv4
from metaopt.tasks.image_episodes import ImageEpisodes


@pytest.fixture(scope="session")
def write_digits():
    """Writes MNIST's four files, of 60 and 20 noisy images with a pattern for each label. Gives their arrays."""

    def write(data_dir, edition="MNIST", size=4, gzipped=False):
        folder, random, arrays = data_dir / edition / "raw", np.random.default_rng(0), {}
        folder.mkdir(parents=True)
        patterns = random.integers(0, 200, (10, size, size))
        for part, count in ("train", 60), ("t10k", 20):
            labels = random.permutation(count) % 10
            arrays[f"{part}-images-idx3-ubyte"] = patterns[labels] + random.integers(0, 56, (count, size, size))
            arrays[f"{part}-labels-idx1-ubyte"] = labels
        for name, x in arrays.items():
            data = bytes([0, 0, 8, x.ndim]) + np.array(x.shape, ">u4").tobytes() + x.astype(np.uint8).tobytes()
            (folder / (name + ".gz" * gzipped)).write_bytes(gzip.compress(data) if gzipped else data)
        return arrays

    return write


@pytest.fixture(scope="session")
def write_cifar():
    """Writes CIFAR-10's pickled batches, of 10 random images each. Gives their images and labels."""

    def write(data_dir, batches=5):
        folder, random, arrays = data_dir / "cifar-10-batches-py", np.random.default_rng(0), {}
        folder.mkdir(parents=True)
        for name in [*(f"data_batch_{number + 1}" for number in range(batches)), "test_batch"]:
            images, labels = arrays[name] = random.integers(0, 256, (10, 32, 32, 3), np.uint8), random.permutation(10)
            content = {"data": images.transpose(0, 3, 1, 2).reshape(10, -1), "labels": labels.tolist()}
            (folder / name).write_bytes(pickle.dumps(content, protocol=2))
        return arrays

    return write


@pytest.fixture(scope="session")
def make_episodes():
    """Few-shot tasks in memory. An image is its class's pattern, under noise that takes the given share."""

    def make(noise=0.3, side=16, counts=(8,) * 12, **episode):
        random, splits = np.random.default_rng(0), {}
        for split in "train", "validation", "test":
            patterns = random.random((len(counts), 4, 4, 1)).repeat(side // 4, 1).repeat(side // 4, 2).repeat(counts, 0)
            images = (255 * ((1 - noise) * patterns + noise * random.random(patterns.shape))).astype(np.uint8)
            splits[split] = ClassImages(images, tuple(f"{split}{n}" for n in range(len(counts))), counts, split)
        defaults = {"network": partial(Conv4, filters=16), "ways": 3, "shots": 2, "queries": 3}
        return ImageEpisodes(splits, **defaults | episode)

    return make


@pytest.fixture(scope="session")
def art(tmp_path_factory):
    """The arguments of a style transfer with random VGG weights, between five pictures of noise."""
    folder, random, weights = tmp_path_factory.mktemp("art"), np.random.default_rng(0), {}
    widths = 3, 64, 64, 128, 128, 256, 256, 256, 512
    for index, before, after in zip((0, 2, 5, 7, 10, 12, 14, 17), widths, widths[1:], strict=False):
        weights[f"features.{index}.weight"] = random.normal(0, (4.5 * before) ** -0.5, (after, before, 3, 3))
        weights[f"features.{index}.bias"] = random.normal(0, 0.1, after)
    save_file({name: torch.tensor(x).float() for name, x in weights.items()}, folder / "vgg16.safetensors")
    (folder / "photos").mkdir()
    for number in range(5):
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / "photos" / f"{number}.png")
    return {"data_dir": folder, "root": folder / "photos", "image_size": 8}


@pytest.fixture
def seeded_torch():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield
