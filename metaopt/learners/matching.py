"""Matching Networks (Vinyals et al. 2016), as Ravi & Larochelle 2017 run them."""

import torch
from torch import Tensor, nn

from metaopt.arguments import Count
from metaopt.learners.base import Learner, cosines, learner
from metaopt.tasks.episodes import Episodes


@learner("matching_net")
class MatchingNet(Learner):
    """A class's logit is the sum of the query's cosines with its support images.

    Vinyals et al. take a softmax over the support images first, and sum that by class.
    """

    def logits(self, support: Tensor, query: Tensor) -> Tensor:
        return cosines(query, support.flatten(1, 2)).unflatten(2, support.shape[1:3]).sum(3)


@learner("matching_net_fce")
class MatchingNetFCE(MatchingNet):
    """With full context embeddings, each image's features depend on the whole support set.

    A bidirectional LSTM reads the support set, and its outputs are added to the features. Each query then attends to
    those `reads` times, through another LSTM.
    """

    reads: Count = 3

    def build(self, task: Episodes, features: int) -> None:
        self.context = nn.LSTM(features, features, batch_first=True, bidirectional=True)
        self.reader = nn.LSTMCell(2 * features, features)

    def logits(self, support: Tensor, query: Tensor) -> Tensor:
        memory = support.flatten(1, 2)
        memory = memory + self.context(memory)[0].unflatten(2, (2, -1)).sum(2)
        read = memory.mean(1, keepdim=True).expand_as(query)
        hidden = cell = torch.zeros_like(query.flatten(0, 1))
        for _ in range(self.reads):
            output, cell = self.reader(torch.cat([query, read], 2).flatten(0, 1), (hidden, cell))
            hidden = output + query.flatten(0, 1)
            read = (hidden.view_as(query) @ memory.mT).softmax(2) @ memory
        return super().logits(memory.view_as(support), hidden.view_as(query))
