"""The first layers of VGG16 (Simonyan & Zisserman, 2015), with torchvision's ImageNet weights."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from metaopt.errors import UserError
from metaopt.files import atomic, writing

_HUB_FILE = "timm/vgg16.tv_in1k", "model.safetensors"
_LAYERS = {  # The index in torchvision's `features`, and the number of filters.
    "conv1_1": (0, 64),
    "conv1_2": (2, 64),
    "conv2_1": (5, 128),
    "conv2_2": (7, 128),
    "conv3_1": (10, 256),
    "conv3_2": (12, 256),
    "conv3_3": (14, 256),
    "conv4_1": (17, 512),
}


def load_vgg(data_dir: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """Each layer's filters and bias. They are downloaded if the data folder lacks them."""
    path = data_dir / "vgg16.safetensors"
    if not path.exists():
        _download(path)
    weights = _read(path)
    return {name: (weights[f"features.{n}.weight"], weights[f"features.{n}.bias"]) for name, (n, _) in _LAYERS.items()}


def _read(path: Path) -> dict[str, Tensor]:
    shapes: dict[str, tuple[int, ...]] = {}
    channels = 3
    for index, filters in _LAYERS.values():
        shapes |= {f"features.{index}.weight": (filters, channels, 3, 3), f"features.{index}.bias": (filters,)}
        channels = filters
    try:
        with safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name).float() for name in shapes}
        if wrong := [name for name, x in weights.items() if x.shape != shapes[name]]:
            raise SafetensorError(f"{wrong[0]} has another shape")
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read VGG16's weights from {path}: {error}. Delete it to download it again.") from error
    return weights


def _download(path: Path) -> None:
    """Keeps only the layers that are used: 12 MB of 550."""
    from huggingface_hub import hf_hub_download

    try:
        whole = Path(hf_hub_download(*_HUB_FILE))
    except Exception as error:  # Its HTTP client's errors have no common base with its own.
        raise UserError(
            f"Cannot download {'/'.join(_HUB_FILE)} from Hugging Face ({error}). Save it as {path}."
        ) from error
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch:
        scratch.write_bytes(save(_read(whole)))
