"""The calls that record work as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class CudaRecorder:
    """Its graphs share their memory, so a replay may overwrite the results of any other."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def rehearse(self, work: Callable[[], Any]) -> Any:
        """Runs eagerly, and raises where the host would wait for the device: that can leave a capture beyond repair."""
        mode = torch.cuda.get_sync_debug_mode()
        with self._aside():
            with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
                torch.cuda.set_sync_debug_mode("error")
            try:
                return work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def record(self, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """The tensors that will hold the results, and the call that fills them."""
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # Freeing an old graph is not allowed during a capture.
        # NCCL's watchdog thread makes calls that the default mode forbids.
        with self._aside(), torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            results = work()
        return results, graph.replay

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """The default stream cannot be captured. This restores it even after a failure, which torch does not."""
        with torch.cuda.device(self.device):
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                try:
                    yield
                finally:
                    torch.cuda.synchronize()
