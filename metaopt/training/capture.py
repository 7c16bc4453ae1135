"""Replays a function as a CUDA graph, which launches all of its kernels at once."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import register_dataclass, tree_leaves, tree_map_only

from metaopt.console import console
from metaopt.draws import Draws, forked_generators
from metaopt.kernels.backend import fusing
from metaopt.training.callbacks import watched
from metaopt.training.cuda_graphs import CudaRecorder

RECORDERS = {"cuda": CudaRecorder}
EAGER_CALLS = 2  # They load libraries and build kernels. Work that comes no more often would not repay a capture.

register_dataclass(Draws)


class Captured[T]:
    """Calls `function`, through one graph for each signature: its tensors' shapes and its other arguments' reprs.

    The function may read the model's weights, update its buffers in place, and draw from torch's generator. All else
    that changes between calls must be an argument. A graph is used only once it has given the eager results. After any
    failure, and on a CPU, the function is simply called.
    """

    def __init__(self, label: str, function: Callable[..., T], model: nn.Module, device: torch.device) -> None:
        self.label, self.function, self.model, self.device = label, function, model, device
        self.recorder = RECORDERS[device.type](device) if device.type in RECORDERS else None
        self.graphs: dict[str, _Graph] = {}
        self.calls = Counter[str]()

    def __call__(self, *arguments: Any) -> T:
        if self.recorder is None or not fusing() or watched():
            return self.function(*arguments)
        signature = self._signature(arguments)
        self.calls[signature] += 1
        with _repeatable_convolutions():
            if self.calls[signature] == EAGER_CALLS + 1:
                try:
                    self.graphs[signature] = self._checked_graph(self.recorder, arguments)
                except Exception as error:  # If the function itself is at fault, the eager call raises it again.
                    reason = str(error).partition("\n")[0]
                    console.print(f"{self.label} runs without a CUDA graph, and so more slowly: {reason}")
                    self.recorder, self.graphs = None, {}
            return self.graphs.get(signature, self.function)(*arguments)

    def _signature(self, arguments: Any) -> str:
        addresses = [x.data_ptr() for x in (*self.model.parameters(), *self.model.buffers())]
        return repr((tree_map_only(Tensor, lambda x: (x.shape, x.dtype), arguments), addresses))

    def _checked_graph(self, recorder: CudaRecorder, arguments: Any) -> "_Graph":
        if any(x.requires_grad for x in _tensors(arguments)):
            raise ValueError("its starting state needs a gradient.")
        with self._undone():
            expected = _tensors(recorder.rehearse(lambda: self.function(*arguments))) + self._buffers()
        with self._undone():
            graph = _Graph(recorder, self.function, arguments)
        with self._undone():
            replayed = _tensors(graph(*arguments)) + self._buffers()
        torch.testing.assert_close(
            replayed, expected, rtol=1e-3, atol=1e-6, equal_nan=True, msg="the graph's results differ from eager ones."
        )
        return graph

    def _buffers(self) -> list[Tensor]:
        return [x.clone() for x in self.model.buffers()]

    @contextmanager
    def _undone(self) -> Iterator[None]:
        before = self._buffers()
        try:
            with forked_generators(self.device):
                yield
        finally:
            _fill(list(self.model.buffers()), before)


class _Graph:
    """A graph reads and writes fixed addresses, so arguments are copied in and results are copied out."""

    def __init__(self, recorder: CudaRecorder, function: Callable[..., Any], arguments: Any) -> None:
        own = tree_map_only(Tensor, torch.clone, arguments)
        self.inputs = _tensors(own)
        self.results, self.replay = recorder.record(lambda: function(*own))

    def __call__(self, *arguments: Any) -> Any:
        _fill(self.inputs, _tensors(arguments))
        self.replay()
        return tree_map_only(Tensor, torch.clone, self.results)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _fill(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@contextmanager
def _repeatable_convolutions() -> Iterator[None]:
    """Some of cuDNN's algorithms add in any order, and an unroll can grow such rounding until the check fails."""
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = before
