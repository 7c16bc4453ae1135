"""A task of your own: few-shot regression of sine waves, with MAML (Finn et al. 2017)."""

from functools import partial

import torch

import metaopt
from metaopt.optimizees import MLP
from metaopt.optimizees.rows import for_rows
from metaopt.optimizers import SGD, Adam
from metaopt.tasks import Labelled, Problems, Supervised
from metaopt.training import Checkpoint, Exam, Method, Start, Trainer, Truncated, compare

NETWORK = partial(MLP, width=40, depth=2, activation="relu", init_std=None)


class Sinusoid(Supervised):
    """y = amplitude·sin(x + phase). Every step sees the same `shots` points, and the score is on others."""

    def __init__(self, network=NETWORK, shots=10):
        super().__init__(network, input_shape=(1,), outputs=1, precision="float32")
        self.shots = shots

    def sample(self, draws, split):
        amplitude = 0.1 + 4.9 * draws.fork("amplitude").uniform(1, 1)  # [problems, 1, 1]
        phase = torch.pi * draws.fork("phase").uniform(1, 1)
        x = 10 * draws.fork("x").uniform(self.shots + 50, 1) - 5
        return Problems(draws, split, {"x": x, "y": amplitude * (x + phase).sin()})

    def batch(self, problems, step):
        return Labelled(problems.data["x"][:, : self.shots], problems.data["y"][:, : self.shots], train=True)

    def held_out_batch(self, problems, step):
        return Labelled(problems.data["x"][:, self.shots :], problems.data["y"][:, self.shots :], train=False)

    def criterion(self, outputs, targets):
        return (outputs - for_rows(targets, len(outputs))).square().mean((1, 2))  # Rows may share a problem.

    def metrics(self, params, buffers, problems):
        return {"final_loss": self.loss(params, buffers, self.held_out_batch(problems, 0))[0]}


def main(folder="outputs/sinusoid", updates=3000):
    task, maml = Sinusoid(), Method(SGD(lr=0.01), Start(learned=True))
    trainer = Trainer(updates=updates, horizon=1, meta_batch=25, validation_tasks=100)
    trainer.fit(task, maml, Adam(lr=0.003), folder, Truncated("held_out", "last", second_order=True))

    solvers = {"maml": Checkpoint.read(folder).model(task), "from scratch": Method(SGD())}
    comparison = compare(Exam(task, "test", problems=200, steps=5), solvers, tuned=["from scratch"])
    metaopt.save_run(folder, comparison, task="sinusoid", updates=updates)
    return comparison.scores


if __name__ == "__main__":
    main()
