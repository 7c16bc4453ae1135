"""A new update rule. It is tuned as a baseline, meta-learned, saved, and used as a torch optimizer."""

import torch

import metaopt
from metaopt.arguments import Decay, NonNegative
from metaopt.optimizers import Adam, Rule, rule
from metaopt.tasks import Quadratics
from metaopt.training import Checkpoint, Exam, Method, Trainer, Truncated, compare


@rule("softsign")
class SoftSign(Rule):
    """θ ← θ − η·m / (|m| + softness), with m an average of the gradients."""

    lr: NonNegative = 0.01
    momentum: Decay = 0.5
    softness: NonNegative = 1.0

    def remember(self, params, layout):
        return {"m": torch.zeros_like(params)}

    def update(self, now, memory):
        m = self.momentum * memory["m"] + (1 - self.momentum) * now.grad
        return now.params - now.lr * m / (m.abs() + self.softness), {"m": m}


def main(folder="outputs/own_rule", updates=300):
    task, method = Quadratics(), Method(SoftSign(lr=0.1, learn=("lr", "momentum", "softness")))
    trainer = Trainer(updates=updates, horizon=20, meta_batch=32, validation_tasks=64)
    trainer.fit(task, method, Adam(lr=0.05), folder, Truncated(weights="last", second_order=True))

    solvers = {"learned": Checkpoint.read(folder).model(task), "tuned": Method(SoftSign()), "adam": Method(Adam())}
    comparison = compare(Exam(task, "test", problems=256, steps=20), solvers)
    metaopt.save_run(folder, comparison, task="quadratics", updates=updates)

    weights = torch.nn.Parameter(torch.ones(3))
    optimizer = metaopt.TorchOptimizer([weights], metaopt.load(folder))
    weights.square().sum().backward()
    optimizer.step()
    return comparison.scores, weights


if __name__ == "__main__":
    main()
