"""Two gloo ranks against one process with twice the meta-batch."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from metaopt.errors import UserError
from metaopt.optimizers import SGD, CoordinatewiseLSTM
from metaopt.tasks.quadratics import Quadratics
from metaopt.training import Method, Trainer, ranks
from metaopt.training.meta_step import MetaStep


def build():
    torch.manual_seed(0)
    rule = CoordinatewiseLSTM(width=3)
    torch.nn.init.normal_(rule.lstm.weights, std=0.3)
    return Quadratics(3).to("cpu", torch.float64), Method(rule)


def train(meta_batch, folder):
    """The meta-gradients of two windows of two batches, then the weights and logs of a whole training."""
    trainer = Trainer(updates=4, horizon=4, unroll=2, meta_batch=meta_batch, log_every=2, validation_tasks=2)
    task, model = build()
    source = trainer.source(task, model)
    step, gradients, lines = MetaStep(model, SGD(lr=0.1)), [], []
    for _ in range(4):
        gradients.append(source())
        step(gradients[-1], 0)  # It averages in place.
    task, model = build()
    trainer.fit(task, model, SGD(lr=0.1), folder, log=lines.append)
    return [tuple(x) for x in gradients], model.state_dict(), [line["meta_loss"] for line in lines]


def test_two_ranks_give_the_meta_gradient_of_twice_the_meta_batch(tmp_path):
    gradients, weights, logged = train(6, tmp_path / "alone")
    subprocess.run([sys.executable, __file__, tmp_path], check=True, timeout=300)
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), (gradients, weights, logged))
    torch.testing.assert_close(torch.load(tmp_path / "1.pt"), (gradients, weights, []))
    assert (tmp_path / "run0/best.safetensors").exists() and not list((tmp_path / "run1").iterdir())


def test_more_processes_than_gpus_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", str(torch.cuda.device_count()))
    with pytest.raises(UserError, match="nproc-per-node"), ranks.joined(torch.device("cuda")):
        pass


def be_rank(rank, port, folder):
    os.environ.update(WORLD_SIZE="2", RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with ranks.joined(torch.device("cpu")):
        torch.save(train(3, folder / f"run{rank}"), folder / f"{rank}.pt")


if __name__ == "__main__":  # The ranks are forked from a fresh process, as autograd's threads do not survive a fork.
    import torch._dynamo  # torch.optim loads it, slowly. Here that is paid once.

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(be_rank, (port, Path(sys.argv[1])), nprocs=2, start_method="fork")
