"""The networks that rules optimize."""

from metaopt.optimizees.conv4 import Conv4
from metaopt.optimizees.convnet import ConvNet
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.mlp import MLP
from metaopt.optimizees.optimizee import Optimizee
from metaopt.optimizees.recurrent import Recurrent
from metaopt.optimizees.resnet import ResNet
from metaopt.optimizees.transformer import Transformer

OPTIMIZEES = {
    "mlp": MLP,
    "conv4": Conv4,
    "convnet": ConvNet,
    "resnet": ResNet,
    "recurrent": Recurrent,
    "transformer": Transformer,
}

__all__ = ["MLP", "OPTIMIZEES", "Conv4", "ConvNet", "Layout", "Optimizee", "Recurrent", "ResNet", "Transformer"]
