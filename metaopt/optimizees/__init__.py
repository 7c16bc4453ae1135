"""The networks that rules optimize."""

from metaopt.optimizees.conv4 import Conv4
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.mlp import MLP
from metaopt.optimizees.optimizee import Optimizee

OPTIMIZEES = {"mlp": MLP, "conv4": Conv4}

__all__ = ["MLP", "OPTIMIZEES", "Conv4", "Layout", "Optimizee"]
