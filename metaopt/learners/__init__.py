"""Few-shot methods that adapt no weights."""

from metaopt.learners.base import LEARNERS, Learner, learner
from metaopt.learners.matching import MatchingNet, MatchingNetFCE
from metaopt.learners.nearest_neighbor import NearestNeighbor
from metaopt.learners.protonet import ProtoNet

__all__ = ["LEARNERS", "Learner", "MatchingNet", "MatchingNetFCE", "NearestNeighbor", "ProtoNet", "learner"]
