"""Whole windows of the LSTM optimizers, against the papers' equations written out in float64 for one problem."""

import copy
import gc
import math
import weakref
from functools import partial

import pytest
import torch
from torch.func import functional_call
from torch.nn.functional import cross_entropy

import metaopt
from metaopt.draws import Draws
from metaopt.optimizees import MLP
from metaopt.optimizers import SGD, CoordinatewiseLSTM, MetaLSTM
from metaopt.tasks import MNIST, Quadratics
from metaopt.training import Exam, Method, Start, Trainer, Truncated

pytestmark = pytest.mark.usefixtures("seeded_torch")


@pytest.fixture
def tasks(tmp_path, write_digits, make_episodes):
    write_digits(tmp_path)
    network = partial(MLP, width=3, init_std=0.5)
    return {
        "quadratics": Quadratics(dimension=5),
        "mnist": MNIST(network, batch_size=8, data_dir=tmp_path),
        "episodes": make_episodes(side=4, network=network),
    }


def coordinatewise(**arguments):
    rule = CoordinatewiseLSTM(**arguments)
    rule.lstm.matrices()[-1].normal_(0, 0.5)  # A head of zeros would hide the layers' gradients.
    return Method(rule)


def meta_learner(**arguments):
    method = Method(MetaLSTM(**arguments), Start(learned=True))
    method.rule.cells["all"].lstm.weights.detach().normal_(0, 0.3)
    return method


def loss_of(task, row, theta, batch):
    if isinstance(task, Quadratics):
        return (batch["W"][row].double() @ theta - batch["y"][row, 0].double()).square().sum()
    weights = {name: x[0] for name, x in task.layout.unflatten(theta[None]).items()}
    return cross_entropy(functional_call(task.optimizee.module, weights, batch.inputs[row].double()), batch.labels[row])


def preprocess(x, p):
    large = x.abs() >= math.exp(-p)
    log = x.where(large, 1).abs().log() / p
    return torch.stack([log.where(large, -1), x.sign().where(large, math.exp(p) * x)], -1)


def lstm(stack, x, state):
    """torch's own cell, on the stack's weights."""
    *layers, head = stack.shape.matrices(stack.weights)
    for layer, matrix in enumerate(layers):
        from_input, from_state, bias = matrix.split([x.shape[1], stack.shape.width, 1], 1)
        old = [state.get((name, layer), x.new_zeros(len(x), stack.shape.width)) for name in "hc"]
        x, state["c", layer] = torch.lstm_cell(x, old, from_input, from_state, bias[:, 0], 0 * bias[:, 0])
        state["h", layer] = x
    return x @ head[:, :-1].T + head[:, -1]


def paper_step(rule, theta, grad, loss, state):
    if isinstance(rule, CoordinatewiseLSTM):
        output = lstm(rule.lstm, grad[:, None] if rule.p is None else preprocess(grad, rule.p), state)
        return (1 - rule.weight_decay) * theta + rule.scale * output[:, 0]
    cell, grad = rule.cells["all"], grad * rule.grad_scale
    from_h = lstm(cell.lstm, torch.cat([preprocess(loss.expand_as(grad), 10), preprocess(grad, 10)], 1), state)
    for index, gate in enumerate("FI"):
        state[gate] = (
            from_h[:, index] + cell.from_weight[index, 0] * theta + cell.from_gate[index, 0] * state.get(gate, 0)
        )
    return (state["F"].sigmoid() if rule.forget_gate else 1) * theta - state["I"].sigmoid() * grad


def plain_windows(task, method, estimator, windows, rows):
    """Each window's mean loss and meta-gradient, by backpropagation through everything."""
    problems = task.sample(Draws.of(0, "train", range(rows)), "train")
    starts, method = method.start(task, problems)[0].detach().double(), copy.deepcopy(method).double()
    parameters, results = [x for x in method.parameters() if x.requires_grad], [[] for _ in windows]
    judged = task.batch if estimator.objective == "train" else task.held_out_batch
    for row in range(rows):
        theta = method.start.weights.params[0] if method.start.learned else starts[row].requires_grad_()
        state, step = {}, 0
        for weights, result in zip(windows, results, strict=True):
            total = 0
            for weight in weights:
                loss = loss_of(task, row, theta, task.batch(problems, step))
                (grad,) = torch.autograd.grad(loss, theta, create_graph=True)
                inputs = (grad, loss) if estimator.second_order else (grad.detach(), loss.detach())
                theta, step = paper_step(method.rule, theta, *inputs, state), step + 1
                total = total + weight / sum(weights) * loss_of(task, row, theta, judged(problems, step))
            scaled = total / total.detach() if estimator.normalize else total
            grads = torch.autograd.grad(scaled, parameters, materialize_grads=True)
            result.append([total.detach(), *grads])
            theta, state = theta.detach().requires_grad_(), {name: x.detach() for name, x in state.items()}
    return [[torch.stack(column).mean(0) for column in zip(*result, strict=True)] for result in results]


def source_of(task, method, estimator, horizon, unroll=None, meta_batch=1):
    return Trainer(updates=1, horizon=horizon, unroll=unroll, meta_batch=meta_batch).source(task, method, estimator)


def assert_plain(task, method, estimator, windows, rows=2):
    source = source_of(task, method, estimator, sum(map(len, windows)), len(windows[0]), rows)
    for expected in plain_windows(task, method, estimator, windows, rows):
        gradient = source()
        assert expected[1].norm() > 0
        for found, wanted in zip([gradient.loss, *gradient.values], expected, strict=True):
            assert ((0 if found is None else found) - wanted).norm() <= 1e-3 * wanted.norm()


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("weight_decay", [0.0, 0.05])
@pytest.mark.parametrize(("name", "p"), [("quadratics", None), ("mnist", 10.0)])
def test_coordinatewise_lstm(tasks, name, p, weight_decay, second_order, backend):
    method, estimator = coordinatewise(p=p, weight_decay=weight_decay), Truncated(second_order=second_order)
    with metaopt.backend(backend):
        assert_plain(tasks[name], method, estimator, [[1] * 4, [1] * 4, [1] * 2])


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("arguments", [{}, {"forget_gate": False, "grad_scale": 1 / 6}])
@pytest.mark.parametrize(("name", "objective"), [("episodes", "query"), ("mnist", "held_out"), ("quadratics", "train")])
def test_meta_learner_lstm(tasks, name, objective, arguments, backend):
    method = meta_learner(**arguments)
    method.rule.cells["all"].lstm.matrices()[-1][:, -1] = torch.tensor([2.0, -3.0])
    with metaopt.backend(backend):
        assert_plain(tasks[name], method, Truncated(objective, "last"), [[0, 0, 0, 1]])


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("weights", "windows"),
    [("uniform", [[1, 1, 1], [1, 1]]), ("last", [[0, 0, 1], [0, 1]]), ([1, 0, 3, 2, 0], [[1, 0, 3], [2, 0]])],
)
def test_loss_weights(tasks, weights, windows, normalize):
    assert_plain(tasks["mnist"], coordinatewise(), Truncated(weights=weights, normalize=normalize), windows)


def test_a_meta_batch_that_runs_in_turns_is_still_the_mean(tasks, monkeypatch):
    monkeypatch.setattr(Quadratics, "rows_at_once", 2)
    assert_plain(tasks["quadratics"], coordinatewise(p=None), Truncated(), [[1, 1], [1, 1]], rows=5)


@pytest.mark.parametrize(("before", "after"), [(2, 8), (8, 2), (3, 2)])
def test_open_problems_go_on_where_another_number_runs_at_once(monkeypatch, before, after):
    def source(at_once):
        monkeypatch.setattr(Quadratics, "rows_at_once", at_once)
        return Trainer(updates=1, horizon=4, unroll=2, meta_batch=5).source(Quadratics(), method)

    method = coordinatewise(p=None)
    (first := source(before))()
    state, expected = copy.deepcopy(first.state()), first()
    (second := source(after)).restore(state)
    torch.testing.assert_close(second(), expected)


@pytest.mark.parametrize(
    ("name", "objective", "make"),
    [
        ("quadratics", "train", partial(coordinatewise, p=None)),
        ("mnist", "train", partial(coordinatewise, weight_decay=0.05)),
        ("episodes", "query", meta_learner),
    ],
)
def test_second_order_equals_finite_differences(tasks, name, objective, make):
    task, method = tasks[name].to("cpu", torch.float64), make()
    fresh = partial(source_of, task, method, Truncated(objective, second_order=True), horizon=4)
    source = fresh()
    for parameter, grad in zip(source.parameters, source().values, strict=True):
        before, nudge, losses = parameter.detach().clone(), 1e-7 * torch.randn_like(parameter), []
        for value in before + nudge, before - nudge, before:
            parameter.data = value
            losses.append(fresh()().loss.item())
        assert (grad * nudge).sum().item() == pytest.approx((losses[0] - losses[1]) / 2, rel=1e-4, abs=1e-14)


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("make", [coordinatewise, meta_learner])
def test_no_graph_survives_a_window(make_episodes, make, second_order):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    alive = weakref.WeakSet()
    source = source_of(make_episodes(), make(), Truncated(second_order=second_order), horizon=6, unroll=2)
    gc.disable()  # A graph that waits for the collector also piles up.
    try:
        for _ in range(2):
            with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
                gradient = source()
            assert not alive
            (run,) = source.runs
            kept = [gradient.loss, run.state.params, *run.state.memory.values(), *run.buffers.values()]
            assert not any(x.requires_grad for x in kept)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "arguments", [{"forget_gate": False}, {"forget_bias": (40, 40)}, {"forget_gate": False, "per_layer": True}]
)
def test_constant_gates_make_the_meta_learner_sgd(make_episodes, arguments):
    task, method = make_episodes(), Method(MetaLSTM(**arguments))
    method.bind(task)
    for cell in method.rule.cells.values():
        head = cell.lstm.matrices()[-1]
        head[1], head[1, -1] = 0, math.log(0.05 / 0.95)
        cell.from_weight.data[1] = cell.from_gate.data[1] = 0
    exam = Exam(task, "test", problems=2, steps=4)
    found, expected = (exam(solver, detailed=True) for solver in (method, Method(SGD(lr=0.05))))
    torch.testing.assert_close(found.curves["loss"], expected.curves["loss"], rtol=1e-4, atol=0)
    torch.testing.assert_close(found.metrics["query_loss"], expected.metrics["query_loss"], rtol=1e-4, atol=0)
    assert found.curves["input_gate/head"].flatten().tolist() == pytest.approx([0.05] * 8)


def test_the_meta_learner_starts_as_the_paper_says():
    cell = MetaLSTM().cells["all"]
    layer, head = cell.lstm.matrices()
    assert 4 <= head[0, -1] <= 5 and -5 <= head[1, -1] <= -4
    assert all(0 < x.abs().max() <= 0.01 for x in (layer, head[:, :-1], cell.from_weight, cell.from_gate))


@pytest.mark.parametrize("per_layer", [False, True])
def test_every_meta_parameter_moves_and_is_saved(make_episodes, tmp_path, per_layer):
    task = make_episodes()
    method = Method(MetaLSTM(per_layer=per_layer), Start(learned=True, head="class_means"))
    method.bind(task)
    before = {name: x.detach().clone() for name, x in method.named_parameters()}
    trainer = Trainer(updates=2, horizon=3, validation_tasks=1)
    trainer.fit(task, method, metaopt.optimizers.Adam(lr=0.01, eps=1e-30), tmp_path, Truncated("query", "last"))
    saved = dict(metaopt.training.Checkpoint.read(tmp_path).model(task).named_parameters())
    for name, x in method.named_parameters():
        assert not x.equal(before[name]), name
        assert x.equal(saved[name]), name
