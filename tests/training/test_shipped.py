"""The rules that come trained, on problems that need no data."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import metaopt
from metaopt.training import Checkpoint, checkpoints

STEPS = 300


def test_each_is_small_and_says_nothing_of_where_it_was_made():
    shipped = checkpoints.shipped()
    assert shipped.keys() == {"mnist_lstm", "universal"}
    for name, path in shipped.items():
        assert path.stat().st_size < 1e6
        assert Checkpoint.read(name).contents["origin"] == {"label": name}
        assert not any(x.requires_grad for x in metaopt.load(name).parameters())


def test_a_mistyped_name_lists_them():
    with pytest.raises(metaopt.UserError, match="mnist_lstm, universal"):
        metaopt.load("universe")


def final_loss(model, build, inputs, labels, steps):
    model = copy.deepcopy(model)
    optimizer = build(model.parameters())
    for batch in torch.randint(len(inputs), (steps, 64), generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    return functional.cross_entropy(model(inputs), labels).item()


def test_universal_beats_adam_on_a_network_unlike_those_it_was_trained_on(seeded_torch):
    inputs = torch.randn(4096, 12)
    labels = (inputs[:, :5] * inputs[:, 5:10]).argmax(1)
    model = nn.Sequential(nn.Linear(12, 48), nn.LayerNorm(48), nn.SiLU(), nn.Linear(48, 5))
    rule = metaopt.load("universal")
    ours = final_loss(model, lambda x: metaopt.TorchOptimizer(x, rule, horizon=STEPS), inputs, labels, STEPS)
    assert ours < final_loss(model, torch.optim.Adam, inputs, labels, STEPS)


def test_the_lstm_fits_patterns_with_the_papers_network(seeded_torch):
    labels = torch.randint(10, (1024,))
    inputs = (torch.rand(10, 784) < 0.2)[labels] * torch.rand(1024, 784)
    model = nn.Sequential(nn.Linear(784, 20), nn.Sigmoid(), nn.Linear(20, 10))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.01)
    ours = final_loss(model, lambda x: metaopt.TorchOptimizer(x, metaopt.load("mnist_lstm")), inputs, labels, 50)
    assert ours < 0.2 * final_loss(model, torch.optim.Adam, inputs, labels, 50)


def test_a_command_takes_one_by_name(tmp_path):
    from metaopt.cli.main import main

    line = "evaluate checkpoint=universal task=quadratics evaluation.tasks=4 logger=none device=cpu"
    assert main([*line.split(), f"run_dir={tmp_path}/run"]) == 0
    assert '"universal"' in (tmp_path / "run/result.json").read_text()
