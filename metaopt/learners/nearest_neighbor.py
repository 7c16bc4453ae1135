"""Nearest neighbour on a pre-trained embedding. Its training is also the pre-training of other methods' starts."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from metaopt.arguments import NonNegative
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.learners.base import Learner, cosines, learner
from metaopt.tasks.episodes import Episodes, Size


@learner("nearest_neighbor")
class NearestNeighbor(Learner):
    """A query takes the label of the support image, or with `class_means` of the class mean, of highest cosine.

    The embedding is trained as an ordinary classifier of all training classes, on batches of `train_ways` classes with
    `train_shots` images each. `neighbor_loss` weighs in neighbourhood components analysis (Goldberger et al. 2004): by
    a softmax over cosines, each image of a batch should pick another of its own class.
    """

    class_means: bool = False
    neighbor_loss: NonNegative = 0.0

    def build(self, task: Episodes, features: int) -> None:
        classes = task.classes("train")
        if classes is None:
            raise UserError("Pre-training needs class labels, which this task hides. Use start=learned or protonet.")
        if self.neighbor_loss and self.train_size(task).shots < 2:
            raise UserError("neighbor_loss needs two images of each class in a batch. Set train_shots to 2 or more.")
        self.classifier = nn.Linear(features, classes)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(10)))

    def train_size(self, task: Episodes) -> Size:
        return super().train_size(task)._replace(queries=0)

    def logits(self, support: Tensor, query: Tensor) -> Tensor:
        if self.class_means:
            support = functional.normalize(support, dim=-1).mean(2, keepdim=True)
        return cosines(query, support.flatten(1, 2)).unflatten(2, support.shape[1:3]).amax(3)

    def loss(self, task: Episodes, draws: Draws) -> Tensor:
        data = task.sample(draws, "train", self.train_size(task)).data
        features, labels = (
            self.embed(task, data["support"], train=True)[0],
            data["classes"][0, data["support_labels"][0]],
        )
        loss = functional.cross_entropy(self.classifier(features), labels)
        if self.neighbor_loss:
            itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
            picks = (self.log_sharpness.exp() * cosines(features, features)).masked_fill(itself, -math.inf)
            right = picks.masked_fill(labels[:, None] != labels, -math.inf)
            loss = loss + self.neighbor_loss * (picks.logsumexp(1) - right.logsumexp(1)).mean()
        return loss
