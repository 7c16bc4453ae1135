"""Every LSTM kernel against the plain definition in float64, and that against torch's own layers."""

import copy
import dataclasses
import os

import pytest
import torch
from torch import nn

from metaopt.kernels import lstm, lstm_plain
from metaopt.kernels.backend import backend, cpu_kernel
from metaopt.kernels.lstm import LSTMStack
from metaopt.kernels.lstm_plain import StackShape

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
SMALL = StackShape(2, 5, 2, 1)
CASES = [  # shape, rows, coordinates
    (StackShape(2, 20, 2, 1), 1, 1000),
    (StackShape(1, 20, 2, 1), 3, 17),
    (StackShape(4, 20, 1, 2), 2, 7),
    (StackShape(1, 1, 1, 1), 1, 1),
    (StackShape(4, 3, 3, 2), 5, 33),
    (StackShape(2, 32, 1, 1), 2, 64),
]


@pytest.fixture
def triton_device(monkeypatch):
    builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    if INTERPRETED:
        # The interpreter spends half its time on overflow checks whose results it then ignores.
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        return "cpu"
    return "cuda" if torch.cuda.is_available() else pytest.skip("test_lstm_targets.py runs this in the interpreter.")


@pytest.fixture(params=["numba", "triton"])
def device(request, monkeypatch):
    """Puts one kernel under every stack, and gives the device that it runs on."""
    on_gpu = request.param == "triton"
    device = request.getfixturevalue("triton_device") if on_gpu else "cpu"
    kernel = pytest.importorskip(f"metaopt.kernels.lstm_{'gpu' if on_gpu else 'cpu'}")
    monkeypatch.setattr(lstm, "_kernel_for", lambda inputs, *_: kernel if inputs.dtype == torch.float32 else lstm_plain)
    return device


def draw(shape, rows=2, coordinates=7, steps=2 if INTERPRETED else 3, device="cpu"):
    """A random stack, its inputs at each step, and a state."""
    if INTERPRETED:  # Each step of each tile takes about a second there.
        coordinates, steps = min(coordinates, 32 // rows), min(steps, 4)
    torch.manual_seed(0)
    stack = LSTMStack(shape)
    nn.init.normal_(stack.weights, std=0.4)
    inputs = [torch.randn(shape.inputs, rows, coordinates).to(device) for _ in range(steps)]
    return stack.to(device), inputs, torch.randn(rows, coordinates, shape.state_size).to(device)


def in_float64(stack, inputs, hidden):
    """The same problem in the precision that only the plain definition has."""
    *inputs, hidden = [x.detach().double().requires_grad_(x.requires_grad) for x in [*inputs, hidden]]
    return copy.deepcopy(stack).double(), inputs, hidden


def unroll(stack, inputs, hidden, overwrite=False):
    outputs = []
    for x in inputs:
        output, hidden = stack(x, hidden, overwrite)
        outputs.append(output)
    return outputs, hidden


def gradients(stack, inputs, hidden, scored=lambda outputs, _: outputs, overwrite=False):
    """The gradients of a fixed, uneven sum over what is `scored`."""
    results = scored(*unroll(stack, inputs, hidden, overwrite))
    loss = sum((x * torch.arange(x.numel()).add(t).cos().view(x.shape).to(x)).sum() for t, x in enumerate(results))
    return torch.autograd.grad(loss, [x for x in [stack.weights, *inputs, hidden] if x.requires_grad])


def assert_agree(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())


@pytest.mark.parametrize(("shape", "rows", "coordinates"), CASES, ids=str)
def test_the_plain_definition_is_lstm_cells_under_a_linear_head(shape, rows, coordinates):
    stack, (inputs,), hidden = in_float64(*draw(shape, rows, coordinates, steps=1))
    *layers, head = stack.matrices()
    x, old, new = inputs.flatten(1).T, iter(hidden.flatten(0, 1).split(shape.width, 1)), []
    for matrix in layers:
        cell = nn.LSTMCell(x.shape[1], shape.width, dtype=torch.float64)
        ih, hh, bias = matrix.split([x.shape[1], shape.width, 1], 1)
        cell.load_state_dict({"weight_ih": ih, "weight_hh": hh, "bias_ih": bias[:, 0], "bias_hh": 0 * bias[:, 0]})
        x, c = cell(x, (next(old), next(old)))
        new += [x, c]
    outputs, state = lstm_plain.step(stack.weights, shape, inputs, hidden)
    torch.testing.assert_close(outputs.flatten(1).T, x @ head[:, :-1].T + head[:, -1])
    torch.testing.assert_close(state.flatten(0, 1), torch.cat(new, 1))


def test_float32_is_fused_unless_the_reference_is_asked_for():
    stack, inputs, hidden = draw(SMALL)
    assert hasattr(stack(inputs[0], hidden)[1].grad_fn, "window")
    with backend("reference"):
        assert not hasattr(stack(inputs[0], hidden)[1].grad_fn, "window")
    assert not hasattr(stack.double()(inputs[0].double(), hidden.double())[1].grad_fn, "window")


@pytest.mark.parametrize(("shape", "rows", "coordinates"), CASES, ids=str)
@torch.no_grad()
def test_steps(device, shape, rows, coordinates):
    problem = draw(shape, rows, coordinates, 2, device)
    (outputs, state), (plain_outputs, plain_state) = unroll(*problem), unroll(*in_float64(*problem))
    assert_agree([*outputs, state], [*plain_outputs, plain_state])


@pytest.mark.parametrize("coordinates", [1, 32, 45])
@torch.no_grad()
def test_steps_with_weights_for_each_row(coordinates):
    stack, (inputs,), hidden = draw(SMALL, 3, coordinates, steps=1)
    weights = stack.weights + 0.3 * torch.randn(3, len(stack.weights))
    outputs, state = torch.func.functional_call(stack, {"weights": weights}, (inputs, hidden))
    for row, own in enumerate(weights.double()):
        expected = lstm_plain.step(own, SMALL, inputs[:, row, None].double(), hidden[row, None].double())
        assert_agree([outputs[:, row, None], state[row, None]], expected)


@torch.no_grad()
def test_steps_from_the_initial_state_on_strided_and_saturating_inputs(device):
    stack, inputs, hidden = draw(SMALL, device=device)
    problem = stack, [1e4 * x.mT.contiguous().mT for x in inputs], stack.initial_state(hidden[..., 0])
    (outputs, state), (plain_outputs, plain_state) = unroll(*problem), unroll(*in_float64(*problem))
    assert_agree([*outputs, state], [*plain_outputs, plain_state])


@pytest.mark.parametrize(("shape", "rows", "coordinates"), CASES, ids=str)
def test_gradients_of_weights_inputs_and_state(device, shape, rows, coordinates):
    stack, inputs, hidden = draw(shape, rows, coordinates, device=device)
    problem = stack, [inputs[0].requires_grad_(), *inputs[1:]], hidden.requires_grad_()

    def scored(outputs, state):
        return [*outputs, state]

    assert_agree(gradients(*problem, scored), gradients(*in_float64(*problem), scored))


def test_weight_gradient_of_a_long_window_from_the_initial_state(device):
    stack, inputs, hidden = draw(StackShape(2, 20, 2, 1), steps=20, device=device)
    problem = stack, inputs, stack.initial_state(hidden[..., 0])
    assert_agree(gradients(*problem), gradients(*in_float64(*problem)))


def test_gradients_across_windows_that_overwrite_their_states(device):
    stack, inputs, hidden = draw(SMALL, steps=5, device=device)
    inputs[2].requires_grad_(), inputs[3].requires_grad_()
    assert_agree(gradients(stack, inputs, hidden, overwrite=True), gradients(*in_float64(stack, inputs, hidden)))


@pytest.mark.parametrize(("steps", "coordinates"), [(1, 750), (3, 300), (45, 40)])
@pytest.mark.parametrize("most_recorded", [0, lstm.MOST_RECORDED])
def test_windows_shorter_and_longer_than_the_cpu_kernels_tape(monkeypatch, steps, coordinates, most_recorded):
    monkeypatch.setattr(lstm, "MOST_RECORDED", most_recorded)
    problem = draw(SMALL, 1, coordinates, steps)
    assert_agree(gradients(*problem), gradients(*in_float64(*problem)))


@pytest.mark.parametrize(("shape", "rows", "coordinates"), CASES, ids=str)
@pytest.mark.parametrize("fitting", [0, 2, 5])
def test_steps_keep_records_while_they_fit_and_the_rest_are_replayed(monkeypatch, shape, rows, coordinates, fitting):
    stack, inputs, hidden = problem = draw(shape, rows, coordinates, steps=5)
    size = cpu_kernel("lstm").record_size(shape, rows * coordinates)
    monkeypatch.setattr(lstm, "FEWEST_RECORDS", 2)
    monkeypatch.setattr(lstm, "MOST_RECORDED", max(fitting, 1) * size)
    assert unroll(*problem)[1].grad_fn.window.recorded == fitting * size
    assert_agree(gradients(*problem, overwrite=True), gradients(*in_float64(*problem)))
    inputs[3].requires_grad_(), hidden.requires_grad_()
    assert unroll(*problem)[1].grad_fn.window.recorded == fitting * size
    assert_agree(gradients(*problem), gradients(*in_float64(*problem)))
    stack.replay_share = 0.5
    assert unroll(stack, inputs[:3], hidden)[1].grad_fn.window.recorded == 0


def test_records_are_reused_only_once_their_graph_is_gone():
    stack, inputs, hidden = draw(SMALL)
    (expected,) = gradients(*in_float64(stack, inputs, hidden), lambda _, state: [state.sum()])

    def places(state):
        return {record.data_ptr() for record in state.grad_fn.window.records}

    first, second = (unroll(stack, [sign * x for x in inputs], hidden)[1] for sign in (1, -1))
    freed = places(second)
    assert not freed & places(first)
    del second
    assert places(unroll(stack, [2 * x for x in inputs], hidden)[1]) == freed
    assert_agree(torch.autograd.grad(first.sum(), stack.weights), [expected])


def test_a_state_is_overwritten_only_on_request_and_never_where_a_replay_starts():
    stack, (x, *_), hidden = draw(SMALL)
    with torch.no_grad():
        start = stack(x, hidden)[1]
    first = stack(x, start, overwrite=True)[1]
    second = stack(x, first)[1]
    assert len({state.data_ptr() for state in (start, first, second)}) == 3
    assert stack(x, second, overwrite=True)[1].data_ptr() == second.data_ptr()


@pytest.mark.parametrize(
    "scored", [lambda outputs, _: outputs[-2:-1], lambda _, state: [state]], ids=["middle", "state"]
)
def test_gradients_when_outputs_go_unused(device, scored):
    problem = draw(SMALL, device=device)
    assert_agree(gradients(*problem, scored), gradients(*in_float64(*problem), scored))


@pytest.mark.parametrize("most_recorded", [0, lstm.MOST_RECORDED])
@pytest.mark.parametrize("steps", [7, 23])
def test_gradients_when_tiles_are_scored_for_different_numbers_of_steps(monkeypatch, steps, most_recorded):
    monkeypatch.setattr(lstm, "MOST_RECORDED", most_recorded)
    problem = draw(StackShape(2, 5, 2, 2), 1, 1001, steps)
    lasting = torch.zeros(2, 1, 1001)
    lasting.view(-1)[torch.randint(2002, (40,))] = torch.randint(steps + 1, (40,)).float()
    lasting[-1, 0, -1] = steps

    def scored(outputs, _):
        return [x * (t < lasting) for t, x in enumerate(outputs)]

    assert_agree(gradients(*problem, scored), gradients(*in_float64(*problem), scored))


def test_a_retained_graph_gives_the_same_bits_again(device):
    stack, inputs, hidden = draw(SMALL, coordinates=70, device=device)
    outputs, state = unroll(stack, inputs, hidden)
    loss = sum(outputs).sum() + state.sum()
    assert torch.equal(*(torch.autograd.grad(loss, stack.weights, retain_graph=True)[0] for _ in range(2)))


def test_a_share_of_the_replay_is_unbiased():
    stack, inputs, hidden = draw(SMALL, coordinates=2500)

    def scored(outputs, _):
        return [x * torch.logspace(-1, 0, 2500) for x in outputs]

    (exact,) = gradients(*in_float64(stack, inputs, hidden), scored)
    stack.replay_share = 0.25
    estimates = torch.stack([gradients(stack, inputs, hidden, scored)[0] for _ in range(400)])
    standard_errors = estimates.std(0) / len(estimates) ** 0.5
    assert ((estimates.mean(0) - exact).abs() < 4.5 * standard_errors).all()
    assert 0.01 * exact.norm() < standard_errors.norm() < 0.15 * exact.norm()  # It does sample, and a bias would show.


def test_a_share_is_ignored_where_the_state_needs_its_gradient(device):
    stack, inputs, hidden = draw(SMALL, coordinates=70, device=device)
    stack.replay_share = 0.1
    problem = stack, inputs, hidden.requires_grad_()
    assert_agree(gradients(*problem), gradients(*in_float64(*problem)))


@torch.no_grad()
def test_a_nan_row_spoils_no_other(device):
    stack, (inputs, *_), hidden = draw(SMALL, rows=3, device=device)
    clean_outputs, clean_state = stack(inputs, hidden)
    inputs[:, 1] = torch.nan
    outputs, state = stack(inputs, hidden)
    assert outputs[:, 1].isnan().all() and state[1].isnan().all()
    assert torch.equal(outputs[:, ::2], clean_outputs[:, ::2]) and torch.equal(state[::2], clean_state[::2])
    assert stack(inputs.nan_to_num(), state)[1][::2].isfinite().all()


def test_a_second_derivative_is_refused(device):
    stack, inputs, hidden = draw(SMALL, device=device)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(stack(inputs[0], hidden)[0].sum(), stack.weights, create_graph=True)


def test_a_state_used_twice_is_refused(device):
    stack, inputs, hidden = draw(SMALL, device=device)
    _, state = stack(inputs[0], hidden)
    with pytest.raises(RuntimeError, match="used twice"):
        (stack(inputs[0], state)[0] + stack(inputs[1], state)[0]).sum().backward()


def test_triton_programs_take_several_tiles_each(triton_device, monkeypatch):
    from metaopt.kernels import lstm_gpu

    monkeypatch.setattr(lstm_gpu, "MAX_PROGRAMS", 2)
    assert lstm._gpu_kernel.__wrapped__(StackShape(2, 5, 1, 1), torch.device(triton_device)) is lstm_gpu


def test_a_replay_in_many_parts_is_right_and_repeats_to_the_bit(monkeypatch):
    monkeypatch.setattr("metaopt.kernels.simd.threads", lambda: 3)
    problem = draw(SMALL, 1, 3000, steps=12)
    first, again = gradients(*problem), gradients(*problem)
    assert_agree(first, gradients(*in_float64(*problem)))
    assert torch.equal(*first, *again)
