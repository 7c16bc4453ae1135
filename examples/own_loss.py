"""Any loss function as a task: tuned rules compete at factorising random matrices."""

import torch

import metaopt
from metaopt.optimizers import SGD, Adam
from metaopt.tasks import Function
from metaopt.training import Exam, Method, compare


def start():
    return {"left": 0.1 * torch.randn(8, 2), "right": 0.1 * torch.randn(2, 8)}


def problem():
    return torch.randn(8, 2) @ torch.randn(2, 8)


def loss(weights, matrix):
    return (weights["left"] @ weights["right"] - matrix).square().mean()


def main(folder="outputs/own_loss"):
    exam = Exam(Function(loss, start, problem), "test", problems=64, steps=50)
    comparison = compare(exam, {"sgd": Method(SGD()), "adam": Method(Adam())})
    metaopt.save_run(folder, comparison, task="factorisation")
    return comparison.scores


if __name__ == "__main__":
    main()
