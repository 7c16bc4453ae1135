"""What a rule would do to one weight, had its gradient been another."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from metaopt.optimizers.base import Rule
from metaopt.tasks.base import Task
from metaopt.training.evaluation import plain
from metaopt.training.unroll import Run, unroll

QUANTILES = 0.99, 0.75  # The probed weights' places among all, by the size of their gradients.
SHARES = 0.0, 0.1, 0.5  # Of the steps.
REACH = 4  # Times a weight's root-mean-square gradient.
POINTS = 41


@torch.no_grad()
def responses(task: Task, rules: Mapping[str, Rule], start: Run, steps: int) -> list[dict[str, Any]]:
    """For a few weights and steps, each rule's update over a range of that weight's gradient.

    The first rule optimizes the problem in `start`. The others are fed its gradients, so all have the same history.
    """
    moments = sorted({int(share * steps) for share in SHARES})
    path = partial(unroll, task, next(iter(rules.values())), start, moments[-1] + 1)
    squares = torch.zeros_like(start.state.params[0])
    for step in path():
        squares += step.grad[0].square()
    sizes = (squares / (moments[-1] + 1)).sqrt()
    weights = dict.fromkeys(int(sizes.argsort()[int(share * len(sizes))]) for share in QUANTILES)
    states = {label: rule.init(start.state.params, task.layout, steps) for label, rule in rules.items()}
    found: list[dict[str, Any]] = []
    for number, step in enumerate(path()):
        hessian = partial(task.hessian, step.params, step.after.buffers, task.batch(start.problems, number))
        for weight in weights if number in moments else ():
            tried = torch.linspace(-REACH, REACH, POINTS).to(sizes) * sizes[weight]
            updates = {label: list[float]() for label in rules}
            for value in tried:
                grad = step.grad.clone()
                grad[0, weight] = value
                for label, state in states.items():
                    after = rules[label].forward(state, grad, step.loss, hessian)
                    updates[label].append(plain((after.params - state.params)[0, weight]))
            found.append({"weight": weight, "step": number + 1, "gradient": plain(tried), "updates": updates})
        states = {label: rules[label].forward(state, step.grad, step.loss, hessian) for label, state in states.items()}
    return sorted(found, key=lambda response: list(weights).index(response["weight"]))
