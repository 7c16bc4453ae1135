"""A callback that sees each inner step: how far the weights move, and what the rule remembers."""

from metaopt.optimizers import Adam
from metaopt.tasks import Quadratics
from metaopt.training import Exam, Method, on_each_step


def print_step(rule, step):
    run = step.after  # Every tensor has a row for each problem, and in tuning for each rate.
    if run.problems.split == "test":
        moved = (run.state.params - step.params).abs().mean()
        remembered = ", ".join(run.state.memory)
        print(f"{rule.name}, step {run.step}: loss {step.loss.mean():.3f}, moved {moved:.3f}, keeps [{remembered}]")


def main():
    with on_each_step(print_step):
        Exam(Quadratics(), "test", problems=8, steps=5)(Method(Adam(lr=0.1)))


if __name__ == "__main__":
    main()
