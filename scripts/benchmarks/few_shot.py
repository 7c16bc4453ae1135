"""Times a Meta-Learner LSTM episode beside a plain port, and a MAML meta-update beside learn2learn's, in float32.

The peers get the same networks, and their episodes ready-made.
"""

import copy
from functools import partial

import ports
import torch
from timing import Work, median_seconds, meta_update, options, print_header, print_race
from torch import Tensor
from torch.nn import functional

from metaopt.draws import Draws
from metaopt.optimizees import Conv4
from metaopt.optimizers import SGD, MetaLSTM
from metaopt.tasks import Episodes, MiniImageNet, Omniglot
from metaopt.training import Method, Start, Truncated

Labelled = tuple[Tensor, Tensor]
TASKS = {"miniImageNet": MiniImageNet, "Omniglot": Omniglot}
STEPS_BY_SHOTS = {1: 12, 5: 8}  # Ravi & Larochelle's code.
MAML_RECIPES = {  # Finn et al.'s network, queries, steps and meta-batch.
    "miniImageNet": (Conv4, 15, 5, 4),
    "Omniglot": (partial(Conv4, filters=64, downsample="stride"), 1, 1, 32),
}


def episode(task: Episodes, number: int = 0) -> tuple[Labelled, Labelled]:
    data = task.sample(Draws.of(0, "benchmark", range(number, number + 1), task.device), "train").data
    support, query = (
        (data[name][0].clone(memory_format=torch.contiguous_format), data[f"{name}_labels"][0])
        for name in ("support", "query")
    )
    return support, query


def plain_episode(task: Episodes, steps: int) -> Work:
    model = ports.MetaLearnerLSTM(copy.deepcopy(task.optimizee.module)).to(task.device)
    optimizer, (support, query) = torch.optim.Adam(model.parameters()), episode(task)

    def work() -> None:
        optimizer.zero_grad()
        model(support, query, steps).backward()
        optimizer.step()

    return work


def learn2learn_update(task: Episodes, steps: int, meta_batch: int) -> Work:
    import learn2learn

    maml = learn2learn.algorithms.MAML(copy.deepcopy(task.optimizee.module), lr=0.05)
    optimizer, episodes = torch.optim.Adam(maml.parameters()), [episode(task, n) for n in range(meta_batch)]

    def work() -> None:
        optimizer.zero_grad()
        for (images, labels), (queries, answers) in episodes:
            learner = maml.clone()
            for _ in range(steps):
                learner.adapt(functional.cross_entropy(learner(images), labels))
            (functional.cross_entropy(learner(queries), answers) / meta_batch).backward()
        optimizer.step()

    return work


def main() -> None:
    chosen = options(__doc__, "meta_lstm", "maml")
    warmup = 1 if chosen.device.type == "cpu" else 4
    print_header("Meta-update", "Peer (ms)", "metaopt (ms)", "Speed-up")
    for name, kind in TASKS.items() if "meta_lstm" in chosen.only else ():
        for shots, steps in STEPS_BY_SHOTS.items():
            task = kind(shots=shots).to(chosen.device)
            method = Method(MetaLSTM(), Start(learned=True))
            ours = meta_update(task, method, Truncated("query", "last"), steps, steps, 1)
            seconds = median_seconds(plain_episode(task, steps), ours, warmup=warmup)
            print_race(f"Meta-Learner LSTM, {name} {shots}-shot, against a plain port", seconds)
    for name, (network, queries, steps, meta_batch) in MAML_RECIPES.items() if "maml" in chosen.only else ():
        task = TASKS[name](network=network, queries=queries).to(chosen.device)
        method = Method(SGD(lr=0.05), Start(learned=True))
        ours = meta_update(task, method, Truncated("query", "last", second_order=True), steps, steps, meta_batch)
        seconds = median_seconds(learn2learn_update(task, steps, meta_batch), ours, warmup=warmup)
        print_race(f"MAML, {name} 1-shot, against learn2learn", seconds)


if __name__ == "__main__":
    main()
