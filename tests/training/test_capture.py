"""Captured work against eager work, with a stand-in for a CUDA graph. Where there is a GPU, with the real one too."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from metaopt.data.cache import ClassImages
from metaopt.data.mnist import Labelled
from metaopt.draws import seeded
from metaopt.kernels import lstm
from metaopt.kernels.backend import backend
from metaopt.learners import LEARNERS
from metaopt.optimizees.conv4 import Conv4
from metaopt.optimizees.mlp import MLP
from metaopt.optimizers import SGD, Adam, CoordinatewiseLSTM, MetaLSTM, Now
from metaopt.tasks import StyleTransfer, images
from metaopt.tasks.image_episodes import ImageEpisodes
from metaopt.tasks.quadratics import Quadratics
from metaopt.training import Exam, Method, Start, Trainer, Truncated, capture
from metaopt.training.capture import EAGER_CALLS, Captured
from metaopt.training.meta_step import MetaStep

aten = torch.ops.aten
CALLS = EAGER_CALLS + 2  # The last is a plain replay.
ON_GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU."))


class Tape(TorchDispatchMode):
    """As a graph does, it refuses to involve the host, and repeats the same operations on the same memory."""

    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        reads = torch.Tag.data_dependent_output in operation.tags
        masks = operation is aten.index.Tensor and any(x is not None and x.dtype == torch.bool for x in arguments[1])
        sizes = torch.Tag.dynamic_output_shape in operation.tags and (masks or operation is not aten.index.Tensor)
        if reads or sizes or (operation is aten.lift_fresh.default and arguments[0].ndim):
            raise RuntimeError(f"{operation} involves the host.\nMore about that.")
        results = operation(*arguments, **keywords or {})
        if not operation.is_view:
            self.entries.append((operation, arguments, keywords or {}, results))
        return results

    @torch.no_grad()
    def replay(self):
        for operation, arguments, keywords, results in self.entries:
            for old, new in zip(tree_leaves(results), tree_leaves(operation(*arguments, **keywords)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class TapeRecorder:
    def __init__(self, device):
        pass

    def rehearse(self, work):
        return work()

    def record(self, work):
        with Tape() as tape:
            return work(), tape.replay


@pytest.fixture(params=["cpu", ON_GPU])
def device(request, monkeypatch):
    monkeypatch.setitem(capture.RECORDERS, "cpu", TapeRecorder)
    monkeypatch.setattr(Now, "plain_t", Now.t)  # On a CPU alone, it reads the step count.
    monkeypatch.setattr("metaopt.draws._FEW", 0)  # And there alone, numpy draws.
    return torch.device(request.param)


def digits(network=lambda *sizes: MLP(*sizes, width=3)):
    draw = np.random.default_rng(0)
    split = Labelled(draw.integers(256, size=(12, 3, 3), dtype=np.uint8), draw.integers(10, size=12, dtype=np.uint8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "load_mnist", lambda *_: dict.fromkeys(["train", "validation", "test"], split))
        return images.MNIST(network, batch_size=4)


def episodes(**settings):
    images = np.random.default_rng(0).integers(256, size=(15, 16, 16, 3), dtype=np.uint8)
    splits = dict.fromkeys(["train", "validation", "test"], ClassImages(images, ("a", "b", "c"), (5, 5, 5), ""))
    sizes = {"ways": 2, "shots": 2, "queries": 2, "flip": True, "shift": 1}
    return ImageEpisodes(splits, network=lambda *sizes: Conv4(*sizes, filters=2), **sizes | settings)


def users_network(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(9, 3), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Linear(3, outputs))


def lstm_method():
    rule = CoordinatewiseLSTM(width=3)
    nn.init.normal_(rule.lstm.weights, std=0.3)
    return Method(rule)


def meta_lstm():
    return Method(MetaLSTM(width=2), Start(learned=True, head="class_means"))


def maml():
    return Method(SGD(lr=0.05), Start(learned=True))


TRAININGS = {  # Task, model, estimator, horizon, window.
    "quadratics": lambda: (Quadratics(3), lstm_method(), Truncated(normalize=True), 5, 2),
    "mnist": lambda: (digits(), lstm_method(), Truncated(normalize=True), 4, 2),
    "users_network": lambda: (digits(users_network), lstm_method(), Truncated(), 2, 1),
    "meta_lstm": lambda: (episodes(batch_size=3), meta_lstm(), Truncated("query", "last"), 2, 2),
    "maml": lambda: (episodes(), maml(), Truncated("query", "last", second_order=True), 1, 1),
    "pretraining": lambda: (episodes(), LEARNERS["nearest_neighbor"](neighbor_loss=1.0), None, 1, 1),
    "protonet": lambda: (episodes(), LEARNERS["protonet"](), None, 1, 1),
}
EXAMS = {  # Task, solver, grid.
    "quadratics": lambda: (Quadratics(3), lstm_method(), None),
    "mnist": lambda: (digits(), lstm_method(), None),
    "meta_lstm": lambda: (episodes(), meta_lstm(), None),
    "protonet": lambda: (episodes(), LEARNERS["protonet"](), None),
    "tuning": lambda: (digits(), Method(Adam()), [{"lr": lr, "beta1": 0.8} for lr in (0.01, 0.1, 1.0)]),
}


def placed(task, device):
    """A tape does not see the CPU kernels, which float64 leaves out."""
    return task.to(device, torch.float64 if device.type == "cpu" else torch.float32)


def train(name, device, graphs):
    torch.manual_seed(0)
    task, model, estimator, horizon, window = TRAININGS[name]()
    source = Trainer(updates=1, horizon=horizon, unroll=window, meta_batch=2).source(
        placed(task, device), model, estimator
    )
    step, gradients, windows = MetaStep(model, SGD(lr=0.01)), [], -(-horizon // window)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capture, "EAGER_CALLS", EAGER_CALLS if graphs else 10**9)
        for update in range(CALLS * windows):
            with seeded(update, device):
                gradients.append(source())
            step(gradients[-1], 0)
    assert len(source.captured.graphs) == (windows if graphs else 0)
    return gradients, model.state_dict()


@pytest.mark.parametrize("name", TRAININGS)
def test_training_is_the_same_with_one_graph_a_window(device, name):
    torch.testing.assert_close(train(name, device, graphs=True), train(name, device, graphs=False))


@pytest.mark.parametrize("name", EXAMS)
def test_scores_are_the_same_and_follow_the_weights(device, name, capsys):
    task, solver, grid = EXAMS[name]()
    solver.bind(placed(task, device))
    exam = Exam(task, "test", problems=2, steps=1)
    for _ in range(CALLS):
        for x in solver.parameters():
            x.detach().mul_(0.9)
        outcome = exam(solver, grid, detailed=True)
    assert [len(x.graphs) for x in exam._latest.values()] == [1] and not capsys.readouterr().err
    torch.testing.assert_close(outcome, Exam(task, "test", 2, 1)(solver, grid, detailed=True))


def test_neural_art_is_captured(device, art, monkeypatch, tmp_path):
    monkeypatch.setenv("METAOPT_CACHE", str(tmp_path))
    task = StyleTransfer(**art)
    monkeypatch.setitem(TRAININGS, "art", lambda: (task, lstm_method(), Truncated(normalize=True), 1, 1))
    torch.testing.assert_close(train("art", device, graphs=True), train("art", device, graphs=False))
    exam, solver = Exam(task, "test", problems=1, steps=1), Method(Adam())
    first, *_, last = (exam(solver, detailed=True) for _ in range(CALLS))
    assert [len(x.graphs) for x in exam._latest.values()] == [1]
    torch.testing.assert_close(first, last)


def test_a_graph_does_not_outlive_the_settings_that_it_fixed(device):
    task, solver = placed(Quadratics(3), device), Method(SGD(lr=0.1))
    exam = Exam(task, "test", problems=2, steps=2)
    for rate, grid in (0.1, None), (0.01, None), (0.01, [{"lr": 0.03}]), (0.01, [{"lr": 0.05}]):
        solver.rule.lr = rate
        for _ in range(CALLS):
            torch.testing.assert_close(exam(solver, grid), Exam(task, "test", 2, 2)(solver, grid))


@pytest.fixture
def meta(monkeypatch):
    """Meta tensors have no values to read or to size a result by. The Triton kernel runs but for its launches."""
    pytest.importorskip("triton")
    from metaopt.kernels import lstm_gpu

    monkeypatch.setattr(lstm, "_kernel_for", lambda *_: lstm_gpu)
    monkeypatch.setattr(lstm_gpu, "_launch", lambda *_: None)

    def move(task, model):
        model.bind(task)
        task.to("meta")
        model.to("meta")

    return move


def assert_all_on_the_device(tape):
    tensors = [x for entry in tape.entries for x in tree_leaves(entry[1:]) if isinstance(x, torch.Tensor)]
    assert tensors and all(x.is_meta or not x.ndim for x in tensors)


@pytest.mark.parametrize("name", ["quadratics", "mnist", "meta_lstm", "maml", "pretraining"])
def test_a_meta_update_needs_no_values(meta, name):
    task, model, estimator, horizon, window = TRAININGS[name]()
    meta(task, model)
    source = Trainer(updates=1, horizon=horizon, unroll=window).source(task, model, estimator)
    with Tape() as tape:
        for _ in range(0, horizon, window):
            assert [x.shape for x in source().values] == [x.shape for x in source.parameters]
    assert_all_on_the_device(tape)


@pytest.mark.parametrize("name", ["mnist", "meta_lstm", "tuning"])
def test_an_exam_needs_no_values(meta, name):
    task, solver, grid = EXAMS[name]()
    meta(task, solver)
    with Tape() as tape:
        outcome = Exam(task, "test", problems=1, steps=1)(solver, grid, detailed=True)
    assert outcome.metrics[task.validation_metric].shape == (1, len(grid or [{}]))
    assert_all_on_the_device(tape)


def test_replays_run_no_python_and_leave_earlier_results_and_arguments_alone(device):
    runs = []

    def function(x, power):
        runs.append(power)
        return {"same": x, "raised": x**power, "power": power}

    captured = Captured("It", function, nn.Module(), device)
    cases = [
        (torch.full((size,), float(n), device=device), p) for n in range(9) for size, p in [(2, 2), (2, 3), (1, 3)]
    ]
    expected = copy.deepcopy([function(*case) for case in cases])
    runs.clear()
    torch.testing.assert_close([captured(*case) for case in cases], expected)
    torch.testing.assert_close([x for x, _ in cases], [result["same"] for result in expected])
    assert len(runs) == 3 * (EAGER_CALLS + 2)  # The rehearsal and the recording.


def test_weights_that_move_get_a_new_graph(device):
    model, x = nn.Linear(1, 1, device=device).requires_grad_(False), torch.ones(1, device=device)
    captured = Captured("It", model, model, device)
    for _ in range(2):
        model.bias.data = model.bias + 1
        torch.testing.assert_close([captured(x) for _ in range(CALLS)], [model(x)] * CALLS)


@pytest.mark.parametrize(
    "fault",
    [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x + x.new_tensor([1, 2])],
    ids=["read", "size", "copy"],
)
def test_what_cannot_be_captured_runs_eagerly_after_one_line(device, fault, capsys):
    model = nn.Module()
    model.calls = nn.Buffer(torch.zeros((), device=device))

    def function(x):
        model.calls.add_(1)
        return fault(x)

    captured, inputs = Captured("It", function, model, device), torch.randn(9, 2, device=device)
    torch.testing.assert_close([captured(x) for x in inputs], [fault(x) for x in inputs])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("It runs without a CUDA graph") and model.calls == len(inputs)


def test_a_graph_that_froze_a_python_value_fails_its_check(device, capsys):
    counter = itertools.count()
    captured = Captured("It", lambda x: x + next(counter), nn.Module(), device)
    results = [captured(torch.zeros((), device=device)).item() for _ in range(9)]
    assert results == sorted(set(results))
    (line,) = capsys.readouterr().err.splitlines()
    assert "differ from eager" in line


def test_an_argument_keeps_its_gradient(device, capsys):
    x = torch.ones((), device=device, requires_grad=True)
    captured = Captured("It", lambda y: 2 * y, nn.Module(), device)
    assert all(torch.autograd.grad(captured(x), x)[0] == 2 for _ in range(CALLS))
    assert "needs a gradient" in capsys.readouterr().err


def test_the_reference_backend_captures_nothing(device):
    captured = Captured("It", torch.neg, nn.Module(), device)
    with backend("reference"):
        assert all(captured(torch.ones((), device=device)) == -1 for _ in range(CALLS))
    assert not captured.graphs
