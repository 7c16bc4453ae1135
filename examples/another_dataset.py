"""Takes the optimizer that own_dataset.py has trained to other data and a wider network."""

from functools import partial

import torch
from torch.utils.data import TensorDataset

import metaopt
from metaopt.optimizees import MLP
from metaopt.optimizers import Adam
from metaopt.tasks import DatasetFitting
from metaopt.training import Checkpoint, Exam, Method, compare


def rings(length=500):
    points = 2 * torch.randn(length, 2)
    return TensorDataset(points, (points.norm(dim=1) / 1.5).long().clamp(max=2))


def main(checkpoint="outputs/own_dataset", folder="outputs/another_dataset"):
    torch.manual_seed(0)
    task = DatasetFitting(rings(), network=partial(MLP, width=32), batch_size=64)
    solvers = {"lstm": Checkpoint.read(checkpoint).model(task), "adam": Method(Adam())}
    comparison = compare(Exam(task, "test", problems=16, steps=40), solvers, tuning_problems=4)
    metaopt.save_run(folder, comparison, task="rings", checkpoint=checkpoint)
    return comparison.scores


if __name__ == "__main__":
    main()
