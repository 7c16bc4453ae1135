"""A new estimator of the meta-gradient: each step's loss is discounted by its distance from the window's end."""

from metaopt.optimizers import SGD, Adam
from metaopt.tasks import Quadratics
from metaopt.training import Estimator, Method, Surrogate, Trainer
from metaopt.training.unroll import unroll


class Discounted(Estimator):
    """The meta-gradient is that of Σ⟨cotangent, weights⟩, so the task's loss needs no graph of its own."""

    def __init__(self, discount=0.8):
        self.discount = discount

    def __call__(self, task, method, run, steps):
        weights, cotangents, total, end = [], [], 0, run.step + steps
        for step in unroll(task, method.rule, run, steps, second_order=True):
            run, share = step.after, self.discount ** (end - step.after.step)
            loss, grad, _ = task.gradient(run.state.params, run.buffers, task.batch(run.problems, run.step))
            weights.append(run.state.params)
            cotangents.append(share * grad)
            total = total + share * loss
        return Surrogate(weights, cotangents, total, run)


def main(folder="outputs/own_estimator", updates=100):
    method = Method(SGD(lr=0.001, learn=("lr",)))
    Trainer(updates=updates, horizon=10, meta_batch=32).fit(Quadratics(), method, Adam(lr=0.1), folder, Discounted())
    print(f"The rate went from 0.001 to {(rate := method.rule.current().lr.item()):.3g}.")
    return rate


if __name__ == "__main__":
    main()
