"""Few-shot meta-updates in float32, beside learn2learn and plain ports.

The peers get the same networks, and their episodes ready-made.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ports
import torch
from fixtures import meta_update
from racing import Contestant, Race, Work
from torch import Tensor, nn
from torch.nn import functional

from metaopt.draws import Draws
from metaopt.learners import MatchingNet, ProtoNet
from metaopt.optimizees import Conv4
from metaopt.optimizers import SGD, MetaLSTM, MetaSGD
from metaopt.tasks import Episodes, MiniImageNet, Omniglot
from metaopt.training import Method, Start, Truncated

Labelled = tuple[Tensor, Tensor]
Episode = tuple[Labelled, Labelled]
WIDE = partial(Conv4, filters=64)


@dataclass(frozen=True)
class Setting:
    data: type[Episodes]
    ways: int = 5
    shots: int = 1
    queries: int = 15
    steps: int = 0
    meta_batch: int = 1
    network: Callable[..., nn.Module] = Conv4

    def task(self, device: torch.device) -> Episodes:
        return self.data(network=self.network, ways=self.ways, shots=self.shots, queries=self.queries).to(device)

    def race(self, name: str, ours: Contestant, **peers: Contestant) -> Race:
        size = f"{'Omniglot' if self.data is Omniglot else 'miniImageNet'} {self.ways}-way {self.shots}-shot"
        size += f", {self.meta_batch} episodes" if self.meta_batch > 1 else ""
        return Race(name, size, partial(ours, self), {k: partial(x, self) for k, x in peers.items()}, gpu_warm_up=4)

    def trained(
        self, build: Callable[[nn.Module], nn.Module], loss: Callable[..., Tensor], device: torch.device
    ) -> Work:
        """A peer's meta-update."""
        task = self.task(device)
        model = build(copy.deepcopy(task.optimizee.module)).to(device)
        optimizer, episodes = torch.optim.Adam(model.parameters()), [_episode(task, n) for n in range(self.meta_batch)]

        def work() -> None:
            optimizer.zero_grad()
            for episode in episodes:
                (loss(model, *episode) / len(episodes)).backward()
            optimizer.step()

        return work


def _episode(task: Episodes, number: int) -> Episode:
    data = task.sample(Draws.of(0, "benchmark", range(number, number + 1), task.device), "train").data
    support, query = (
        (data[name][0].clone(memory_format=torch.contiguous_format), data[f"{name}_labels"][0])
        for name in ("support", "query")
    )
    return support, query


def adapting(rule: Callable[[], nn.Module], second_order: bool, setting: Setting, device: torch.device) -> Work:
    method, estimator = Method(rule(), Start(learned=True)), Truncated("query", "last", second_order)
    return meta_update(setting.task(device), method, estimator, horizon=setting.steps, meta_batch=setting.meta_batch)


def ported_meta_lstm(setting: Setting, device: torch.device) -> Work:
    return setting.trained(ports.MetaLearnerLSTM, lambda model, *episode: model(*episode, setting.steps), device)


def learn2learn(algorithm: str, second_order: bool, setting: Setting, device: torch.device) -> Work:
    from learn2learn import algorithms

    def loss(model: nn.Module, support: Labelled, query: Labelled) -> Tensor:
        learner = model.clone()
        for _ in range(setting.steps):
            learner.adapt(functional.cross_entropy(learner(support[0]), support[1]))
        return functional.cross_entropy(learner(query[0]), query[1])

    return setting.trained(partial(getattr(algorithms, algorithm), lr=0.05, first_order=not second_order), loss, device)


def embedding(learner: Callable[[], nn.Module], setting: Setting, device: torch.device) -> Work:
    return meta_update(setting.task(device), learner())


def ported_embedding(logits: Callable[[Tensor, Tensor], Tensor], setting: Setting, device: torch.device) -> Work:
    def loss(model: nn.Module, support: Labelled, query: Labelled) -> Tensor:
        known, asked = model(torch.cat([support[0], query[0]])).split([len(support[0]), len(query[0])])
        return functional.cross_entropy(logits(known.unflatten(0, (setting.ways, -1)), asked), query[1])

    return setting.trained(lambda network: nn.Sequential(*list(network)[:-1]), loss, device)


def _distances(support: Tensor, query: Tensor) -> Tensor:
    return -torch.cdist(query, support.mean(1)).square()


def _cosines(support: Tensor, query: Tensor) -> Tensor:
    return functional.normalize(query, dim=1) @ functional.normalize(support, dim=2).sum(1).T


def races() -> list[Race]:
    """Steps, meta-batches and networks are those of the authors' code."""
    strided = partial(Setting, Omniglot, queries=1, network=partial(WIDE, downsample="stride"))
    mini = Setting(MiniImageNet, steps=5, meta_batch=4)
    meta_lstm = {
        "small": Setting(Omniglot, steps=12),
        "usual": Setting(MiniImageNet, steps=12),
        "5_shot": Setting(MiniImageNet, shots=5, steps=8),
        "tenfold": Setting(MiniImageNet, ways=10, shots=5, steps=12),
        "20_way": Setting(Omniglot, ways=20, steps=12),
    }
    maml = {
        "small": strided(steps=1, meta_batch=4),
        "usual": strided(steps=1, meta_batch=32),
        "20_way": strided(ways=20, steps=5, meta_batch=8),
        "miniimagenet": mini,
    }
    protonet = {
        "small": Setting(Omniglot, queries=5),
        "usual": Setting(Omniglot, ways=60, queries=5),
        "tenfold": Setting(MiniImageNet, ways=16, shots=5),
    }

    def gradient_based(name: str, setting: Setting, rule: Callable[[], nn.Module], second_order: bool) -> Race:
        peer = partial(learn2learn, "MetaSGD" if rule is MetaSGD else "MAML", second_order)
        return setting.race(name, partial(adapting, rule, second_order), learn2learn=peer)

    def metric_based(name: str, setting: Setting, learner: type[nn.Module], logits: Callable[..., Tensor]) -> Race:
        return setting.race(name, partial(embedding, learner), plain=partial(ported_embedding, logits))

    sgd, lstm = partial(SGD, lr=0.05), partial(adapting, MetaLSTM, False)
    return [
        *(setting.race(f"meta_lstm/{size}", lstm, plain=ported_meta_lstm) for size, setting in meta_lstm.items()),
        *(gradient_based(f"maml/{size}", setting, sgd, True) for size, setting in maml.items()),
        gradient_based("fomaml/usual", mini, sgd, False),
        gradient_based("meta_sgd/usual", maml["usual"], MetaSGD, True),
        *(metric_based(f"protonet/{size}", setting, ProtoNet, _distances) for size, setting in protonet.items()),
        metric_based("matching_net/usual", Setting(MiniImageNet), MatchingNet, _cosines),
    ]
