"""What every rule must do. A hand-designed rule needs a row in CASES, and a learned one a row in LEARNED."""

import json
import math
from functools import partial

import pytest
import torch
from schedulefree import AdamWScheduleFree
from torch import optim
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close

from metaopt.errors import UserError
from metaopt.optimizers import RULES, SWATS, LocalSWATS, Muon, Newton, State
from metaopt.optimizers.adapter import TorchOptimizer

STEPS = 200
TESTED_ELSEWHERE = {"gated_descent", "meta_lstm", "meta_sgd", "grouped"}
LEARNED = {  # Their oracles are in files of their own.
    "coordinatewise_lstm": {"width": 3},
    "rnnprop": {"width": 3},
    "lstm_gac": {"width": 3, "averaged": 1},
    "ntm_bfgs": {"width": 3, "averaged": 1},
    "mlp": {},
}


def library(cls, schedule=None, **arguments):
    return lambda problem: problem.run_torch(partial(cls, **arguments), STEPS, schedule)


def formula(steps, **arguments):
    """An oracle written from the equations: a generator that changes θ in place, once for each step t from 1."""

    def run(problem):
        theta = problem.starts[0].clone()
        stepping = steps(problem, theta, ((t, problem.grad(theta, t - 1)) for t in range(1, STEPS + 1)), **arguments)
        run.found = list(stepping)[-1]
        return theta

    return run


def undo_bias_correction(optimizer):
    return LambdaLR(optimizer, lambda step: (1 - 0.9 ** (step + 1)) / math.sqrt(1 - 0.999 ** (step + 1)))


def adagrad_with_eps_inside(weights):
    return optim.Adagrad(weights, lr=0.1, eps=0, initial_accumulator_value=0.01)


def lion(problem, theta, grads):
    m = 0
    for _, g in grads:
        theta -= 0.01 * ((0.9 * m + 0.1 * g).sign() + 0.1 * theta)
        m = 0.99 * m + 0.01 * g
        yield


def newton(problem, theta, grads):
    for t, g in grads:
        hessian = torch.autograd.functional.hessian(partial(problem.loss, step=t - 1), theta, vectorize=True)
        theta -= 0.1 * torch.linalg.solve(hessian + 0.2 * torch.eye(len(theta), dtype=theta.dtype), g)
        yield


def muon(problem, theta, grads, original=False):
    m, v, slow = 0, 0, 0
    for t, g in grads:
        m, v, slow = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2, 0.95 * slow + 0.05 * g
        step = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8)
        ahead = slow if original else 0.05 * g + 0.95 * slow
        for place, rows, columns in (slice(0, 6), 2, 3), (slice(8, 14), 3, 2):
            u, s, vt = torch.linalg.svd(ahead[place].view(rows, columns), full_matrices=False)
            s = s / s.norm()
            for _ in range(5):  # On singular values, the matrix iteration is a scalar polynomial.
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            scale = math.sqrt(max(1, rows / columns)) if original else 0.2 * math.sqrt(max(rows, columns))
            step[place] = scale * (u * s @ vt).flatten()
        theta -= 0.01 * step
        yield


def adam_steps(grads):
    m, v = 0, 0
    for t, g in grads:
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        yield t, g, -0.01 * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (v.sqrt() + 1e-9)


def swats(problem, theta, grads, tolerance=0.05, relative=True):
    average, sgd, found = 0, None, None
    for t, g, p in adam_steps(grads):
        if sgd:
            theta.grad = g
            sgd.step()
        else:
            theta += p
            gamma = float(p @ p / -(p @ g))
            average = 0.999 * average + 0.001 * gamma
            rate = average / (1 - 0.999**t)
            if t > 1 and rate > 0 and abs(rate - gamma) < tolerance * (rate if relative else 1):
                sgd, found = optim.SGD([theta], lr=0.1 * rate, momentum=0.9), {"switch_step": t, "switch_rate": rate}
        yield found


def local_swats(problem, theta, grads):
    a, b, old, rate, velocity = torch.zeros(5, len(theta), dtype=theta.dtype)
    tensors = [slice(0, 6)] * 6 + [slice(6, 8)] * 2 + [slice(8, 14)] * 6
    for t, g, p in adam_steps(grads):
        a, b = 0.999 * a + 0.001 * p**2, 0.999 * b - 0.001 * p * g
        for i, tensor in enumerate(tensors):
            if rate[i]:
                velocity[i] = 0.9 * velocity[i] + g[i]
                theta[i] -= 0.1 * rate[i] * velocity[i]
                continue
            theta[i] += p[i]
            if t % 3 == 0:
                ratio = a[i] / b[i] if b[i] > 0 else 0
                if 0 < ratio <= 1.2 * a[tensor].sum() / b[tensor].sum() and abs(ratio - old[i]) < 0.02 * ratio:
                    rate[i] = ratio
                old[i] = ratio
        yield {"switched": float((rate > 0).double().mean())}


def row(name, oracle, **arguments):
    return pytest.param(name, arguments, oracle, id="-".join([name, *arguments]))


CASES = [
    row("sgd", library(optim.SGD)),
    row("momentum", library(optim.SGD, momentum=0.9)),
    row("nesterov", library(optim.SGD, momentum=0.9, nesterov=True)),
    row("adagrad", library(optim.Adagrad)),
    row("adagrad", library(adagrad_with_eps_inside), lr=0.1, eps=0.01, eps_inside=True),
    row("rmsprop", library(optim.RMSprop)),
    row("adadelta", library(optim.Adadelta)),
    row("adam", library(optim.Adam)),
    row("adam", library(optim.Adam, betas=(0.0, 0.0)), beta1=0.0, beta2=0.0),
    row("adam", library(optim.Adam, undo_bias_correction, eps=0), eps=1e-15, bias_correction=False),
    row("adamw", library(optim.AdamW)),
    row("radam", library(optim.RAdam)),
    row("radam", library(optim.RAdam, lr=0.02, betas=(0.8, 0.9), eps=0.01), lr=0.02, beta1=0.8, beta2=0.9, eps=0.01),
    row("schedule_free", library(AdamWScheduleFree)),
    row("schedule_free", library(AdamWScheduleFree, weight_decay=0.1, warmup_steps=5), weight_decay=0.1, warmup=5),
    row("lion", formula(lion), lr=0.01, weight_decay=0.1),
    row("newton", formula(newton), lr=0.1, damping=0.2),
    row("muon", formula(muon), lr=0.01),
    row("muon", formula(muon, original=True), lr=0.01, scaling="original", nesterov=False),
    row("swats", formula(swats), lr=0.01, tolerance=0.05),
    row("swats", formula(swats, tolerance=5e-4, relative=False), lr=0.01, tolerance=5e-4, relative=False),
    row("local_swats", formula(local_swats), lr=0.01, check_every=3, cap=1.2),
]
LEARNED_CASES = [row(name, None, **arguments) for name, arguments in LEARNED.items()]
with_oracle = pytest.mark.parametrize(("name", "arguments", "oracle"), CASES)


def built(name, arguments):
    """A learned rule gets the same weights each time. None is zero, which would hide the others."""
    rule, generator = RULES[name](**arguments), torch.Generator().manual_seed(0)
    for key, weights in rule.named_parameters():
        if not key.startswith("learned."):
            torch.nn.init.normal_(weights, std=0.02 if key == "log_rate_changes" else 0.5, generator=generator)
    return rule.double() if name in LEARNED else rule


@pytest.fixture(params=[pytest.param(case.values[:2], id=case.id) for case in [*CASES, *LEARNED_CASES]])
def rule(request):
    return built(*request.param)


def rebuilt(rule, **changes):
    return built(rule.name, rule.arguments() | changes)


def numbers(rule):
    return {name: value for name, value in rule.arguments().items() if isinstance(value, float) and value}


def learnable(rule):
    names = [name for name in numbers(rule) if name not in (*rule.thresholds, "decay_share")]
    return ("lr", "weight_decay") if rule.no_derivative else tuple(names)


def test_every_rule_has_a_row():
    own = {name for name, cls in RULES.items() if cls.__module__.startswith("metaopt.")}
    parts_of_others = {"orthogonal_momentum"}
    assert own - TESTED_ELSEWHERE - parts_of_others == {case.values[0] for case in [*CASES, *LEARNED_CASES]}


@with_oracle
def test_agrees_with_its_oracle(problem, name, arguments, oracle):
    rule, expected = RULES[name](**arguments), oracle(problem)
    state = problem.run(rule, problem.starts, STEPS)
    assert_close(rule.solution(state)[0], expected, rtol=0, atol=1e-10)
    if name.endswith("swats"):
        observed = {key: rule.observe(state)[key][0].item() for key in oracle.found}
        assert observed == pytest.approx(oracle.found)
        assert 0 < observed.get("switched", 0.5) < 1


def test_the_adapter_takes_the_same_steps(problem, rule):
    weights = {name: x[0].clone().requires_grad_() for name, x in problem.layout.unflatten(problem.starts).items()}
    optimizer = TorchOptimizer(weights.items(), rule)
    for step in range(12):
        loss = problem.loss(torch.cat([weight.flatten() for weight in weights.values()]), step)
        grads = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        for weight, grad in zip(weights.values(), grads, strict=True):
            weight.grad = grad
        optimizer.step()
    optimizer.eval()
    expected = rule.solution(problem.run(rule, problem.starts, 12))[0]
    assert_close(torch.cat([weight.flatten() for weight in weights.values()]), expected, rtol=0, atol=1e-12)


def test_batched_equals_looped(problem, rule):
    looped = [rule.solution(problem.run(rule, start[None], 12)) for start in problem.starts]
    assert_close(rule.solution(problem.run(rule, problem.starts, 12)), torch.cat(looped), rtol=0, atol=1e-12)


def test_each_row_may_have_its_own_hyperparameters(problem, rule):
    pieces = {"l2": 0.1, "weight_decay": 0.1, "clip_value": 0.8, "clip_norm": 1.5, "decay": "cosine"}
    rule = rebuilt(rule, **pieces)
    shares = torch.tensor([[1.0], [0.95], [0.85]], dtype=torch.float64)
    grid = {name: value * shares for name, value in numbers(rule).items() if name not in ("p", "replay_share")}
    batched = rule.replace(**grid)
    solutions = batched.solution(problem.run(batched, problem.starts, 12))
    for index, start in enumerate(problem.starts):
        single = rebuilt(rule, **{name: values[index].item() for name, values in grid.items()})
        assert_close(solutions[index], single.solution(problem.run(single, start[None], 12))[0], rtol=0, atol=1e-12)


def test_a_step_changes_nothing_that_it_is_given(problem, rule):
    state = problem.run(rule, problem.starts, 3)
    before = state.map(torch.clone)
    problem.step(rule, state)
    assert_close(state[:4], before[:4], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dead", [7, 14], ids=["half", "all"])
def test_meta_gradients_are_finite_at_zero_gradients(problem, rule, dtype, dead):
    rule = rebuilt(rule, weight_decay=0.1, clip_norm=1.0)
    rule = rebuilt(rule, learn=learnable(rule)).to(dtype)
    start, alive = problem.starts.to(dtype, copy=True).requires_grad_(), torch.arange(14) >= dead
    state = problem.run(rule, start, 8, lambda grad: grad * alive)
    grads = torch.autograd.grad(problem.loss(rule.solution(state)).sum(), [start, *rule.parameters()])
    assert all(grad.isfinite().all() for grad in grads)
    assert grads[0].all()


def test_meta_gradients_match_finite_differences(problem, rule):
    rule = rebuilt(rule, l2=0.05, weight_decay=0.1, clip_norm=2.0, clip_value=1.0, warmup=2)
    rule = rebuilt(rule, learn=learnable(rule)).double()
    start = problem.starts.clone().requires_grad_()

    def objective():
        return problem.loss(rule.solution(problem.run(rule, start, 8))).sum()

    objective().backward()
    for name, weight in [("start", start), *rule.learned.items()]:
        with torch.no_grad():
            weight += 3e-6
            above = objective()
            weight -= 6e-6
            below = objective()
            weight += 3e-6
        assert weight.grad.sum().item() == pytest.approx((above - below).item() / 6e-6, rel=1e-5, abs=5e-9), name


def test_learning_starts_from_the_given_values(problem, rule):
    rule = rebuilt(rule, weight_decay=0.1)
    learning = rebuilt(rule, learn=learnable(rule))  # Its meta-parameters stay float32, whatever the weights are.
    ours, fixed = (each.solution(problem.run(each, problem.starts, 8)) for each in (learning, rule))
    assert_close(ours, fixed, rtol=0, atol=1e-4)


def test_float32_follows_float64(problem, rule):
    single, double = (problem.run(rule.to(x.dtype), x, 12) for x in (problem.starts.float(), problem.starts))
    assert all(x.dtype == torch.float32 and len(x) == 3 for x in (single.params, *single.memory.values()))
    assert_close(rule.solution(single), rule.solution(double).float(), rtol=0, atol=1e-5)


def test_a_saved_rule_and_state_continue_exactly(problem, rule, tmp_path):
    rule = rebuilt(rule, learn=("lr",), decay="linear")
    with torch.no_grad():
        rule.learned["lr"] -= 0.5
        state = rule.init(problem.starts, problem.layout, 12)
        for _ in range(7):
            state = problem.step(rule, state)
        torch.save([json.dumps(rule.arguments()), rule.state_dict(), state[:4]], tmp_path / "saved")
        arguments, weights, tensors = torch.load(tmp_path / "saved", weights_only=True)
        loaded, state = RULES[rule.name](**json.loads(arguments)), State(*tensors, problem.layout)
        loaded.load_state_dict(weights, assign=True)
        for _ in range(5):
            state = problem.step(loaded, state)
        assert torch.equal(loaded.solution(state), rule.solution(problem.run(rule, problem.starts, 12)))


@pytest.mark.parametrize("name", [name for name in LEARNED if RULES[name].rowwise])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_each_row_may_have_its_own_meta_parameters(problem, name, dtype):
    rule, starts = built(name, LEARNED[name]).to(dtype), problem.starts.to(dtype)
    own = {key: x + 0.3 * torch.randn(3, *x.shape) for key, x in rule.named_parameters()}

    def run(weights, start):
        state = rule.init(start, problem.layout)
        for _ in range(6):
            state = problem.step(lambda *inputs: torch.func.functional_call(rule, weights, inputs), state)
        return state.params

    looped = [run({key: x[index] for key, x in own.items()}, starts[index, None]) for index in range(3)]
    assert_close(run(own, starts), torch.cat(looped))


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e300])
def test_a_diverged_row_spoils_no_other(problem, rule, poison):
    rule, results = rebuilt(rule, clip_norm=2.0), []
    for value in 0.0, poison:
        start = problem.starts.index_fill(0, torch.tensor(1), value).requires_grad_()
        solution = rule.solution(problem.run(rule, start, 8))
        results.append((solution[::2], torch.autograd.grad(solution.sum(), start)[0][::2]))
    assert_close(*results, rtol=0, atol=1e-12)


def test_muon_follows_torch_within_its_bfloat16(problem):
    start, *grads = torch.randn(STEPS + 1, 12, 8, generator=torch.Generator().manual_seed(0))
    for scaling, theirs in ("original", "original"), ("match_adamw", "match_rms_adamw"):
        weights = start.clone(), start.clone()
        ours = TorchOptimizer(weights[:1], Muon(scaling=scaling, weight_decay=0.1))
        reference = optim.Muon(weights[1:], adjust_lr_fn=theirs)
        for grad in grads:
            weights[0].grad, weights[1].grad = grad.clone(), grad.clone()
            ours.step()
            reference.step()
        moved = weights[1] - start * (1 - 1e-4) ** STEPS
        assert (weights[0] - weights[1]).norm() < 0.03 * moved.norm()


def test_muon_leaves_the_named_tensors_to_adam(problem):
    ours = problem.run(Muon(adam_for=("wide.*", "tall.*")), problem.starts, 20).params[0]
    assert_close(ours, problem.run_torch(optim.Adam, 20), rtol=0, atol=1e-12)


@pytest.mark.parametrize("cls", [SWATS, LocalSWATS])
def test_swats_without_tolerance_is_adam(problem, cls):
    rule = cls(tolerance=0, eps=0)
    state = problem.run(rule, problem.starts, 110)
    assert_close(state.params[0], problem.run_torch(partial(optim.Adam, eps=0), 110), rtol=0, atol=1e-12)
    assert not rule.observe(state)["switched"].any()


def test_newton_solves_a_quadratic_in_one_step_and_descends_from_a_saddle():
    hessian = torch.tensor([[[3.0, 1.0], [1.0, 2.0]], [[1.0, 0.0], [0.0, -2.0]]], dtype=torch.float64)
    start, rule = torch.ones(2, 2, dtype=torch.float64), Newton()
    grad = hessian.sum(2)
    bowl, saddle = rule(rule.init(start), grad, hessian=lambda: hessian).params
    assert_close(bowl, torch.zeros_like(bowl))
    assert_close(saddle, 1 - grad[1] / (hessian[1].diag() + 10))  # The first power of ten above 2.


def test_newton_refuses_what_it_cannot_do():
    rule, params = Newton(), torch.zeros(1, 2)
    with pytest.raises(UserError, match="2,001"):
        rule.init(torch.zeros(1, 2001))
    with pytest.raises(UserError, match="create_graph"):
        rule(rule.init(params), params)
