"""Prototypical Networks."""

from torch import Tensor

from metaopt.learners.base import Learner, learner


@learner("protonet")
class ProtoNet(Learner):
    """Snell et al. 2017: a class is the mean of its embedded support images, and logit = −‖query − mean‖²."""

    def logits(self, support: Tensor, query: Tensor) -> Tensor:
        means = support.mean(2)
        return 2 * query @ means.mT - means.square().sum(2)[:, None]  # ‖query‖² is the same for every class.
