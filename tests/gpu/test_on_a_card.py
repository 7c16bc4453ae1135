"""What only a GPU can show. The LSTM's and the capture's own tests also run on one, at small sizes."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import metaopt
from metaopt.data.cache import ClassImages
from metaopt.draws import Draws
from metaopt.kernels import lstm, lstm_plain
from metaopt.kernels.lstm_plain import StackShape
from metaopt.optimizers import SGD, Adam, CoordinatewiseLSTM, MetaLSTM
from metaopt.tasks.image_episodes import ImageEpisodes
from metaopt.tasks.quadratics import Quadratics
from metaopt.training import Checkpoint, Exam, Method, Start, Trainer, Truncated, capture

GPU = "cuda:0"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


@pytest.mark.parametrize(
    ("shape", "count", "steps"), [(StackShape(2, 20, 2, 1), 15_910, 20), (StackShape(4, 20, 1, 2), 32_901, 8)], ids=str
)
def test_the_chosen_kernel_at_the_papers_sizes(shape, count, steps):
    torch.manual_seed(0)
    stack, inputs = lstm.LSTMStack(shape).to(GPU), torch.randn(steps, shape.inputs, 1, count, device=GPU)
    torch.nn.init.normal_(stack.weights, std=0.2)
    assert lstm._kernel_for(inputs, shape) is not lstm_plain

    def results(inputs):
        hidden, loss = stack.initial_state(inputs[0, 0]), 0
        for x in inputs:
            output, hidden = stack(x, hidden)
            loss = loss + output.square().sum()
        return hidden, *torch.autograd.grad(loss, stack.weights)

    fused, again = results(inputs), results(inputs)
    stack.double()
    for got, repeated, wanted in zip(fused, again, results(inputs.double()), strict=True):
        assert torch.equal(got, repeated)
        assert (got - wanted).abs().max() < 1e-4 * wanted.abs().max()


def test_draws_are_those_of_the_cpu():
    def drawn(device):
        draws = Draws.of(0, "test", range(5), device).fork("part")
        return draws.integers(1000, 7), draws.distinct(50, 7), draws.uniform(7), draws.normal(7)

    torch.testing.assert_close(drawn(GPU), drawn("cpu"), check_device=False)


@pytest.mark.parametrize("rule", [MetaLSTM, SGD], ids=["meta_lstm", "maml"])
def test_graphs_of_full_episodes_give_the_eager_gradients(rule, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(120, 84, 84, 3), dtype=np.uint8)
    splits = dict.fromkeys(["train", "validation", "test"], ClassImages(images, tuple("abcdef"), (20,) * 6, ""))
    task, model = ImageEpisodes(splits, shots=5, flip=True, shift=8).to(GPU), Method(rule(), Start(learned=True))

    def gradients(graphs):
        estimator = Truncated("query", "last", second_order=rule is SGD)
        source = Trainer(updates=1, horizon=5, meta_batch=2).source(task, model, estimator)
        results = [source() for _ in range(5)]
        assert len(source.captured.graphs) == graphs
        return results

    replayed = gradients(graphs=1)
    monkeypatch.setattr(capture, "EAGER_CALLS", 10**9)
    torch.testing.assert_close(replayed, gradients(graphs=0))


def fit(device, folder, stop_at=None):
    def log(line):
        if line["update"] == stop_at:
            raise InterruptedError

    torch.manual_seed(0)
    model = Method(CoordinatewiseLSTM(p=None))
    trainer = Trainer(updates=24, horizon=6, unroll=2, meta_batch=4, log_every=1, save_seconds=0)
    with contextlib.suppress(InterruptedError):
        trainer.fit(Quadratics().to(device), model, Adam(eps=1e-3), folder, log=log)
    return model.rule.lstm.weights.cpu()


@pytest.mark.parametrize(("first", "second"), [("cpu", GPU), (GPU, "cpu")])
def test_a_run_goes_on_and_is_scored_on_the_other_device(first, second, tmp_path, capsys):
    fit(first, tmp_path / "moved", stop_at=12)  # The last save holds problems that are still open.
    moved, unmoved = fit(second, tmp_path / "moved"), fit("cpu", tmp_path / "unmoved")
    torch.testing.assert_close(moved, unmoved, rtol=0, atol=1e-4)
    assert torch.equal(metaopt.load(tmp_path / "moved").lstm.weights, moved)
    tasks = [Quadratics().to(device) for device in (first, second)]
    scores = [Exam(task, "test", 8, 6).validate(Checkpoint.read(tmp_path / "moved").model(task)) for task in tasks]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    assert "more slowly" not in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="There is no second GPU.")
def test_two_cards_train_as_one_with_twice_the_meta_batch(tmp_path):
    def losses(processes):
        folder = tmp_path / str(processes)
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        settings = f"device={GPU} logger=none evaluation.tasks=0 trainer.updates=20 trainer.log_every=1".split()
        own = f"trainer.meta_batch={8 // processes}", f"run_dir={folder}"
        subprocess.run([sys.executable, *torchrun, "-m", "metaopt", "train", *settings, *own], check=True)
        return [json.loads(line)["meta_loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]

    assert losses(2) == pytest.approx(losses(1), rel=1e-2)
