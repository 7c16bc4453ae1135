"""Learned optimizers: exact meta-updates, and steps in a user's loop, beside plain and compiled PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import ports
import torch
from arithmetic import at_peak
from fixtures import MODELS, WIDTHS, Model, cifar_resnet18, flat_mnist, meta_update, mnist, mnist_size, rule_step
from racing import TWICE, Contestant, Race, Target, Work, speed_up
from torch import nn
from torch.nn import functional

from metaopt import backend
from metaopt.kernels.allocator import keep_large_blocks
from metaopt.optimizees.layout import Layout
from metaopt.optimizers import CoordinatewiseLSTM, Memory, Muon, Now, PerParameterMLP, RNNprop
from metaopt.tasks import Quadratics
from metaopt.training import PES, Method, Truncated

HORIZON, UNROLL = 100, 20


def _plain_and_compiled(port: Callable[[bool, torch.device], Work]) -> dict[str, Contestant]:
    return {"plain": partial(port, False), "compiled": partial(port, True)}


def _prepared(lstm: ports.CoordinatewiseLSTM, compiled: bool, device: torch.device) -> ports.CoordinatewiseLSTM:
    if compiled:
        lstm.compile(dynamic=False)
    return lstm.to(device)


@dataclass(frozen=True)
class MetaUpdate:
    hidden: int | None = 20  # The MNIST MLP's units, or None for quadratics.
    meta_batch: int = 1
    width: int = 20
    second_order: bool = False
    rnnprop: bool = False
    evolution: bool = False

    def ours(self, device: torch.device) -> Work:
        task = mnist(self.hidden, device) if self.hidden else Quadratics().to(device)
        kind = RNNprop if self.rnnprop else partial(CoordinatewiseLSTM, p=10.0 if self.hidden else None)
        method = Method(kind(width=self.width, replay_share=1.0))
        estimator = PES() if self.evolution else Truncated(second_order=self.second_order)
        return meta_update(task, method, estimator, horizon=HORIZON, unroll=UNROLL, meta_batch=self.meta_batch)

    def lstm(self, compiled: bool, device: torch.device) -> ports.CoordinatewiseLSTM:
        kind = ports.RNNprop if self.rnnprop else ports.CoordinatewiseLSTM
        return _prepared(kind(self.hidden is not None, self.width), compiled, device)

    def updates(self, lstm: ports.CoordinatewiseLSTM, device: torch.device) -> Work:
        keep_large_blocks()  # It speeds up the port too.
        count = 1 if self.evolution else self.meta_batch
        if self.hidden:
            problem = ports.mlp_problems(self.hidden, count, *flat_mnist(device))
        else:
            problem = ports.quadratic_problems(count, device)
        if self.evolution:
            return ports.persistent_es_updates(lstm, problem, HORIZON, UNROLL, self.meta_batch).__next__
        return ports.truncated_updates(lstm, problem, HORIZON, UNROLL, self.second_order).__next__

    def port(self, compiled: bool, device: torch.device) -> Work:
        return self.updates(self.lstm(compiled, device), device)

    def race(self, name: str, note: str = "", target: Target = TWICE) -> Race:
        size = mnist_size(self.hidden) if self.hidden else f"{self.meta_batch:,} quadratics"
        return Race(name, f"{size}, {note}" if note else size, self.ours, _plain_and_compiled(self.port), target)


def _meta_updates() -> Iterator[Race]:
    for size, hidden in WIDTHS.items():
        yield MetaUpdate(hidden).race(f"lstm/mnist/{size}", target=speed_up(3 if size == "usual" else 2))
    yield MetaUpdate(7, width=13).race("lstm/mnist/narrow", "LSTM width 13")
    yield MetaUpdate(7, width=64).race("lstm/mnist/wide", "LSTM width 64")
    yield MetaUpdate(2, meta_batch=32).race("lstm/mnist/meta_batch", "32 at once")
    yield MetaUpdate(second_order=True).race("lstm/mnist/second_order", "second derivatives")
    for size, count in ("small", 13), ("usual", 128), ("tenfold", 1280):
        yield MetaUpdate(None, count).race(f"lstm/quadratics/{size}", target=speed_up(4 if size == "usual" else 2))
    yield MetaUpdate(None, 128, second_order=True).race("lstm/quadratics/second_order", "second derivatives")
    for size in "small", "usual":
        yield MetaUpdate(WIDTHS[size], rnnprop=True).race(f"rnnprop/{size}")
    yield MetaUpdate(WIDTHS["small"], 8, evolution=True).race("pes/small", "8 pairs")
    yield MetaUpdate(WIDTHS["usual"], 2, evolution=True).race("pes/usual", "2 pairs")
    # Every layer's products in a replayed window: twice going forward, and twice going back. The MLP's, both ways.
    multiply_adds = UNROLL * (15_910 * 4 * (80 * 22 + 80 * 40 + 20) + 128 * (2 * 784 * 20 + 3 * 20 * 10))
    limit = {"its products at the cores' peak": partial(at_peak, multiply_adds)}
    yield replace(MetaUpdate().race("limit/mnist"), peers=limit, target=speed_up(1 / 1.3, "within 1.3x"))


def _ported_lstm_step(model: Model, compiled: bool, device: torch.device) -> Work:
    theta = nn.utils.parameters_to_vector(model().parameters()).detach().to(device)
    lstm, grad = _prepared(ports.CoordinatewiseLSTM(), compiled, device), torch.randn_like(theta)
    states = lstm.initial(theta)

    @torch.no_grad()
    def work() -> None:
        update, states[:] = lstm(grad, states)
        theta.add_(update)

    return work


class _CompiledMLP(PerParameterMLP):
    """The whole update is compiled, once for each shape."""

    def update(self, now: Now, memory: Memory) -> tuple[torch.Tensor, Memory]:
        layout = Layout({str(index): shape for index, shape in enumerate(now.before.layout.shapes.values())})
        assert layout.sizes  # Fills the cache, which the compiler cannot.
        with torch._dynamo.config.patch(recompile_limit=64):
            return _compiled_update(self, now._replace(before=now.before._replace(layout=layout)), memory)


_compiled_update = torch.compile(PerParameterMLP.update, dynamic=False)


def _defined_step(model: Model, compiled: bool, device: torch.device) -> Work:
    return backend("reference")(rule_step(model, _CompiledMLP if compiled else PerParameterMLP, device))


def _forward_and_back(device: torch.device) -> Work:
    model = cifar_resnet18().to(device)
    images, labels = torch.randn(64, 3, 32, 32, device=device), torch.randint(10, (64,), device=device)
    return lambda: torch.autograd.grad(functional.cross_entropy(model(images), labels), list(model.parameters()))


def _steps() -> Iterator[Race]:
    for size in "small", "usual":
        text, model = MODELS[size]
        peers = _plain_and_compiled(partial(_ported_lstm_step, model))
        yield Race(f"step/lstm/{size}", text, partial(rule_step, model, CoordinatewiseLSTM), peers)
    for size, (text, model) in MODELS.items():
        peers = _plain_and_compiled(partial(_defined_step, model))
        yield Race(f"step/mlp/{size}", text, ours := partial(rule_step, model, PerParameterMLP), peers)
    yield Race("step/mlp/eager", text, ours, {"plain": peers["plain"]}, speed_up(8))
    share = speed_up(4, "adds under 25%")
    yield Race("step/mlp/share", text, ours, {"forward and back on 64 images": _forward_and_back}, share)
    ours = partial(rule_step, model, partial(PerParameterMLP, output="orthogonalised"))
    yield Race("step/mlp/orthogonalised", text, ours, {"metaopt's Muon": partial(rule_step, model, Muon)}, None)


def races() -> list[Race]:
    return [*_meta_updates(), *_steps()]
