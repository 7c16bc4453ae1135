"""Any `Dataset` as a task: an LSTM learns to fit a network to spirals."""

import torch
from torch.utils.data import Dataset

import metaopt
from metaopt.optimizers import Adam, CoordinatewiseLSTM
from metaopt.tasks import DatasetFitting
from metaopt.training import Checkpoint, Exam, Method, Trainer, Truncated, compare


class Spirals(Dataset):
    def __init__(self, arms=3, length=1000):
        self.arms, self.length = arms, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        radius, arm = torch.rand(()), index % self.arms
        angle = 4 * radius + 2 * torch.pi * arm / self.arms + 0.1 * torch.randn(())
        return 3 * radius * torch.stack([angle.cos(), angle.sin()]), arm


def main(folder="outputs/own_dataset", updates=1000):
    task = DatasetFitting(Spirals(), batch_size=64)  # Validation and test each take a fifth.
    trainer = Trainer(updates=updates, horizon=40, unroll=10, meta_batch=4, validate_every=100)
    trainer.fit(task, Method(CoordinatewiseLSTM()), Adam(lr=0.01), folder, Truncated(normalize=True))

    solvers = {"lstm": Checkpoint.read(folder).model(task), "adam": Method(Adam())}
    comparison = compare(Exam(task, "test", problems=16, steps=40), solvers, tuning_problems=4)
    metaopt.save_run(folder, comparison, task="spirals", updates=updates)
    return comparison.scores


if __name__ == "__main__":
    main()
