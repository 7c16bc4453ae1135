import pytest
import torch
from pydantic import ValidationError
from torch.func import functional_call

from metaopt.errors import UserError
from metaopt.kernels.backend import backend
from metaopt.optimizees.conv4 import Conv4

ROWS, BATCH = 4, 3
CASES = {
    "fused": ((3, 19, 23), {}, 2, torch.float32),
    "grey and wide": ((1, 16, 34), {"filters": 64, "feature_norm": 3.0}, 4, torch.float32),
    "many channels": ((5, 17, 16), {"momentum": 0.9}, 1, torch.float32),
    "few filters": ((3, 19, 23), {"filters": 5}, 2, torch.float32),
    "double": ((3, 19, 23), {}, 2, torch.float64),
    "stride": ((1, 28, 28), {"downsample": "stride"}, 4, torch.float32),
    "stride, shared and odd": ((2, 21, 9), {"downsample": "stride", "filters": 6}, 2, torch.float64),
}


class Setup:
    """Rows of random weights, with gains of both signs, as views of one flat tensor."""

    def __init__(self, shape, options, problems, dtype):
        torch.manual_seed(0)
        self.net = Conv4(shape, 5, **options).to(dtype)
        parts = [
            torch.randn(ROWS, p.numel(), dtype=dtype) * (1 if "norm" in name else p.detach().std())
            for name, p in self.net.named_parameters()
        ]
        self.flat = torch.cat(parts, 1).requires_grad_()
        self.buffers = {
            name: torch.rand(ROWS, len(b), dtype=dtype) + (0.5 if "var" in name else -0.5)
            for name, b in self.net.named_buffers()
            if "running" in name
        }
        self.inputs = torch.rand(problems, BATCH, *shape[1:], shape[0], dtype=dtype).permute(0, 1, 4, 2, 3)
        self.direction = torch.randn_like(self.flat)

    def weights(self):
        named = dict(self.net.named_parameters())
        parts = self.flat.split([p.numel() for p in named.values()], 1)
        return {name: part.view(ROWS, *p.shape) for (name, p), part in zip(named.items(), parts, strict=True)}

    def fast(self, train):
        return self.net.forward_rows(self.weights(), self.buffers, self.inputs, train)

    def plain(self, train):
        weights, logits, states = self.weights(), [], []
        for row, images in enumerate(self.inputs.repeat_interleave(ROWS // len(self.inputs), 0)):
            states.append({name: b[row].clone() for name, b in self.buffers.items()})
            own = {name: w[row] for name, w in weights.items()}
            logits.append(functional_call(self.net.train(train), own | states[-1], images.contiguous()))
        return torch.stack(logits), {name: torch.stack([state[name] for state in states]) for name in self.buffers}

    def derivatives(self, logits, orders=2):
        found, scalar = [logits], logits.logsumexp(-1).sum()
        for order in range(1, orders + 1):
            found += torch.autograd.grad(scalar, self.flat, create_graph=order < orders)
            scalar = (found[-1] * self.direction).sum()
        return found


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_rows_match_the_plain_network_to_second_order(case, train):
    setup = Setup(*CASES[case])
    (logits, buffers), (plain_logits, plain_buffers) = setup.fast(train), setup.plain(train)
    torch.testing.assert_close(buffers, plain_buffers)
    assert not any(buffer.requires_grad for buffer in buffers.values())
    for actual, expected in zip(setup.derivatives(logits), setup.derivatives(plain_logits), strict=True):
        assert error(actual, expected) < (1e-4 if logits.dtype == torch.float32 else 1e-10)


def test_kernels_match_the_reference_backend_to_third_order():
    setup = Setup(*CASES["fused"])
    with backend("reference"):
        expected = setup.derivatives(setup.fast(True)[0], orders=3)
    assert error(setup.derivatives(setup.fast(True)[0], orders=3)[-1], expected[-1]) < 1e-3


@pytest.mark.parametrize("case", ["fused", "stride"])
def test_autocast_stays_close_and_returns_float32(case):
    setup = Setup(*CASES[case])
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits, buffers = setup.fast(True)
    assert {logits.dtype, *(buffer.dtype for buffer in buffers.values())} == {torch.float32}
    pairs = zip(setup.derivatives(logits), setup.derivatives(setup.plain(True)[0]), strict=True)
    for (actual, expected), tolerance in zip(pairs, (0.03, 0.3, 0.4), strict=True):
        assert 1e-4 < error(actual, expected) < tolerance


def test_a_gradient_taken_under_autocast_can_be_differentiated():
    setup = Setup(*CASES["fused"])
    with torch.autocast("cpu", dtype=torch.bfloat16):
        actual = setup.derivatives(setup.fast(True)[0])
    assert error(actual[-1], setup.derivatives(setup.plain(True)[0])[-1]) < 0.4


def test_statistics_survive_bright_images_of_low_contrast():
    setup = Setup((3, 84, 84), {}, 1, torch.float32)
    setup.inputs = 200 + 10 * setup.inputs
    assert error(setup.fast(True)[0], setup.plain(True)[0]) < 1e-3


def test_other_devices_need_no_kernel():
    setup = Setup(*CASES["fused"])
    weights, buffers = ({name: t.to("meta") for name, t in group.items()} for group in (setup.weights(), setup.buffers))
    logits, _ = setup.net.forward_rows(weights, buffers, setup.inputs.to("meta"), True)
    (gradient,) = torch.autograd.grad(logits.sum(), weights["block1.conv.weight"])
    assert gradient.is_meta and gradient.shape == (ROWS, 32, 3, 3, 3)


def test_weights_without_a_head_give_features():
    setup = Setup(*CASES["grey and wide"])
    body = {name: w for name, w in setup.weights().items() if not name.startswith("head")}
    features, _ = setup.net.forward_rows(body, setup.buffers, setup.inputs, True)
    assert features.shape == (ROWS, BATCH, 128)
    torch.testing.assert_close(features.norm(dim=-1), torch.full((ROWS, BATCH), 3.0))


@pytest.mark.parametrize("train", [True, False])
def test_dropout_acts_only_in_training(train):
    setup = Setup((3, 16, 16), {"dropout": 0.5}, 1, torch.float32)
    assert torch.equal(setup.fast(train)[0], setup.fast(train)[0]) != train


def test_a_nan_weight_spoils_its_own_row_only():
    setup = Setup(*CASES["fused"])
    setup.flat.data[1, 0] = torch.nan
    assert setup.fast(True)[0].isnan().flatten(1).any(1).tolist() == [False, True, False, False]


def test_the_miniimagenet_network_has_the_published_size():
    assert sum(p.numel() for p in Conv4((3, 84, 84), 5).parameters()) == 32_901


def test_bad_arguments_are_refused():
    with pytest.raises(UserError, match="downsample=stride"):
        Conv4((1, 15, 28), 5)
    with pytest.raises(ValidationError, match="dropout"):
        Conv4((1, 28, 28), 5, dropout=1.0)
