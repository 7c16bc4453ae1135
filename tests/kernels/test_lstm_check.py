"""The check that a GPU kernel must pass before a run uses it. The CPU kernel, sound or spoilt, plays that part."""

import sys
from types import SimpleNamespace

import pytest
import torch

from metaopt import kernels
from metaopt.kernels import lstm, lstm_cpu, lstm_plain
from metaopt.kernels.lstm_plain import StackShape


@pytest.fixture
def chosen(monkeypatch):
    def choose(kernel):
        monkeypatch.delattr(kernels, "lstm_gpu", raising=False)
        monkeypatch.setitem(sys.modules, "metaopt.kernels.lstm_gpu", kernel)
        first, second = (lstm._gpu_kernel(StackShape(2, 20, 2, 1), torch.device("cpu")) for _ in range(2))
        assert first is second
        return first

    yield choose
    lstm._gpu_kernel.cache_clear()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_sound_kernel_is_taken_in_silence_and_without_a_random_draw(chosen, mode, capsys):
    before = torch.get_rng_state()
    with mode():
        assert chosen(lstm_cpu) is lstm_cpu
    assert not capsys.readouterr().err and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("factor", [1.001, torch.nan])
@pytest.mark.parametrize(("call", "result"), [("step", 0), ("step", 1), ("replay", 0), ("replay", 1), ("replay", 2)])
def test_any_wrong_result_brings_the_plain_definition_and_one_line(chosen, call, result, factor, capsys):
    def spoilt(*arguments):
        return [x * factor if index == result else x for index, x in enumerate(getattr(lstm_cpu, call)(*arguments))]

    assert chosen(SimpleNamespace(**vars(lstm_cpu) | {call: spoilt})) is lstm_plain
    (line,) = capsys.readouterr().err.splitlines()
    assert "differ from the plain definition" in line


def test_a_kernel_that_cannot_be_imported_brings_the_plain_definition(chosen, capsys):
    assert chosen(None) is lstm_plain
    (line,) = capsys.readouterr().err.splitlines()
    assert "ModuleNotFoundError" in line
