import copy
import pickle
from functools import partial

import pytest
import torch
from schedulefree import AdamWScheduleFree
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

from metaopt import optimizers as rules
from metaopt.errors import UserError
from metaopt.optimizers import bundle
from metaopt.optimizers.adapter import TorchOptimizer

PAIRS = {
    "sgd": (rules.SGD(lr=0.01), partial(optim.SGD, lr=0.01)),
    "adamw": (rules.AdamW(lr=0.01), partial(optim.AdamW, lr=0.01)),
    "radam": (rules.RAdam(lr=0.01), partial(optim.RAdam, lr=0.01)),
    "momentum": (rules.Momentum(lr=0.01, l2=0.1), partial(optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.1)),
}
pairs = pytest.mark.parametrize(("rule", "reference"), PAIRS.values(), ids=PAIRS)


@pytest.fixture(params=["bundled", "sliced"])
def either_size(request, monkeypatch):
    """Small models take the paths of large ones too."""
    if request.param == "sliced":
        monkeypatch.setattr(bundle, "SLICE", 16)
        monkeypatch.setattr(bundle, "SMALL", 8)


def network(dtype=torch.float64):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Tanh(), nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4)
    return nn.Sequential(*layers).to(dtype)


def loss_of(model, step):
    images = torch.randn(8, 2, 4, 4, generator=torch.Generator().manual_seed(step))
    return (model(images.to(model[0].weight.dtype)) - 1).square().mean()


def train(model, optimizer, steps=range(12), before_step=lambda model, step: None, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        before_step(model, step)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model


def assert_same(model, other, atol=1e-12):
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=atol)


def assert_follows(rule, reference, build=network, select=nn.Module.parameters, schedule=None, **options):
    models = []
    for make in partial(TorchOptimizer, rule=rule), reference:
        model = build()
        optimizer = make(select(model))
        models.append(train(model, optimizer, scheduler=schedule and schedule(optimizer), **options))
    assert_same(*models)


@pairs
def test_it_follows_torch(rule, reference, either_size):
    assert_follows(rule, reference)


def test_groups_set_their_own_hyperparameters():
    def groups(model):
        return [
            {"params": model[0].parameters(), "lr": 0.1, "betas": (0.5, 0.9), "name": "stem"},
            {"params": model[3].parameters(), "weight_decay": 0, "eps": 0.1},
            {"params": []},
            {"params": model[5:].parameters(), "lr": torch.tensor(0.125, dtype=torch.float64)},
        ]

    assert_follows(*PAIRS["adamw"], select=groups)


def test_a_group_added_later_starts_its_own_count():
    ours, theirs = network(), network()
    runs = (
        (ours, TorchOptimizer(ours[3:].parameters(), rules.Adam()), {"beta1": 0.5}),
        (theirs, optim.Adam(theirs[3:].parameters()), {"betas": (0.5, 0.999)}),
    )
    for model, optimizer, values in runs:
        train(model, optimizer, before_step=lambda model, step: model[0].zero_grad())
        optimizer.add_param_group({"params": model[0].parameters()} | values)
        train(model, optimizer)
    assert_same(ours, theirs)


@pairs
@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.StepLR, step_size=3),
        partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=5),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=13),
        partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=4),
    ],
    ids=lambda schedule: schedule.func.__name__,
)
def test_schedulers(rule, reference, schedule):
    if type(rule) is rules.SGD and schedule.func in (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR):
        schedule = partial(schedule, cycle_momentum=False)
    assert_follows(rule, reference, schedule=schedule)


def test_a_replaced_decay_needs_no_horizon():
    assert_follows(rules.Adam(decay="cosine").replace(decay="none"), optim.Adam)


def test_a_decay_runs_over_the_horizon():
    ours, theirs = network(), network()
    train(ours, TorchOptimizer(ours.parameters(), rules.Adam(decay="cosine"), horizon=12))
    reference = optim.Adam(theirs.parameters())
    assert_same(ours, train(theirs, reference, scheduler=lr_scheduler.CosineAnnealingLR(reference, 12)))


def test_learned_hyperparameters_give_their_present_values():
    rule = rules.Adam(learn=("lr", "beta1")).double()
    for weight in rule.parameters():
        weight.detach().zero_()
    for each in rule, rule.current():
        assert_follows(each.replace(eps=1.0), partial(optim.Adam, lr=1.0, betas=(0.5, 0.999), eps=1.0))


def test_a_closure_runs_once_with_gradients_and_its_loss_is_returned():
    ours, theirs, losses = network(), network(), []
    optimizer = TorchOptimizer(ours.parameters(), rules.Adam())

    def closure():
        optimizer.zero_grad(set_to_none=False)
        losses.append(loss_of(ours, len(losses)))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert all(optimizer.step(closure) is losses[step] for step in range(12))
    assert_same(ours, train(theirs, optim.Adam(theirs.parameters())))


@pairs
def test_weights_without_gradients_keep_their_state(rule, reference, either_size):
    def drop(model, step):
        for index, weight in enumerate(model.parameters()):
            if step == 5 or (step + index) % 3 == 0:
                weight.grad = None

    assert_follows(rule, reference, before_step=drop)
    assert_follows(rule.replace(clip_norm=1e6), reference, before_step=drop)


def frozen():
    model = network()
    model[0].weight.requires_grad_(False)
    model[5].requires_grad_(False)
    return model


def tied():
    model = network()
    model[6].weight = model[5].weight
    return model


def channels_last():
    return network().to(memory_format=torch.channels_last)


@pytest.mark.parametrize("build", [frozen, tied, channels_last])
def test_unusual_weights(build, either_size):
    assert_follows(*PAIRS["adamw"], build)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    "rule", [rules.SWATS(l2=0.1), rules.Muon(weight_decay=0.1), rules.Newton(damping=1.0)], ids=repr
)
def test_frozen_weights_do_not_disturb_rules_that_couple(rule):
    ours, without = frozen(), frozen()
    trainable = [(name, weight) for name, weight in without.named_parameters() if weight.requires_grad]
    for model, weights in (ours, ours.named_parameters()), (without, trainable):
        optimizer = TorchOptimizer(weights, rule)
        for step in range(2):
            loss_of(model, step).backward(create_graph=True)
            optimizer.step()
            optimizer.zero_grad()
    assert_same(ours, without)
    assert torch.equal(ours[0].weight, frozen()[0].weight)


@pairs
def test_sparse_gradients_count_as_dense(rule, reference):
    ours, theirs = (nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=flag) for flag in (True, False))
    for model, build in (ours, partial(TorchOptimizer, rule=rule)), (theirs, reference):
        model(torch.tensor([1, 1, 3])).sum().backward()
        build(model.parameters()).step()
    assert_same(ours, theirs, 2e-7)


def test_bfloat16_weights_take_float32_steps(either_size):
    ours, wide = network(torch.bfloat16), network(torch.bfloat16).float()
    reference = optim.Adam(wide.parameters(), lr=0.01)

    def step_reference(model, step):
        for weight, other in zip(model.parameters(), wide.parameters(), strict=True):
            other.data, other.grad = weight.detach().float(), weight.grad.float()
        reference.step()

    train(ours, TorchOptimizer(ours.parameters(), rules.Adam(lr=0.01)), before_step=step_reference)
    assert_close(ours.state_dict(), wide.bfloat16().state_dict(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad"])
def test_float32_roots_follow_torch_and_leave_a_weight_without_gradient_alone(name):
    ours, theirs = network(torch.float32), network(torch.float32)
    train(ours, TorchOptimizer(ours.parameters(), getattr(rules, name)(lr=1e-3)))
    assert_same(ours, train(theirs, getattr(optim, name)(theirs.parameters(), lr=1e-3)), 1e-5)
    weight = torch.ones(3)
    weight.grad = torch.zeros(3)
    TorchOptimizer([weight], getattr(rules, name)(eps=0.0)).step()
    assert weight.tolist() == [1, 1, 1]


def test_sgd_rounds_a_bfloat16_weight_once():
    weight, grad = torch.randn(2, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected, weight.grad = (weight.double() - 0.3 * grad.double()).bfloat16(), grad
    TorchOptimizer([weight], rules.SGD(lr=0.3)).step()
    assert (weight != expected).sum() < 30  # Near ties, which float32 and float64 break differently.


def test_a_pickled_optimizer_goes_on_stepping_its_model():
    model, theirs = network(), network()
    optimizer = TorchOptimizer(model.parameters(), rules.Adam())
    ours, optimizer = pickle.loads(pickle.dumps((train(model, optimizer, range(6)), optimizer)))
    assert_same(train(ours, optimizer, range(6, 12)), train(theirs, optim.Adam(theirs.parameters())))


def test_the_model_may_change_type_after_the_optimizer_is_made():
    ours, theirs = network(torch.float32), network()
    optimizer = TorchOptimizer(ours.parameters(), rules.Adam())
    assert_same(train(ours.double(), optimizer), train(theirs, optim.Adam(theirs.parameters())))


def test_grad_scaler_unscales_and_skips_overflows():
    models = []
    for build in partial(TorchOptimizer, rule=rules.Adam(eps=0.1)), partial(optim.Adam, eps=0.1):
        model, scaler = network(torch.float32), torch.amp.GradScaler("cpu")
        optimizer = build(model.parameters())
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (torch.inf if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
        models.append(model)
    assert_same(*models, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["adamw", "schedule_free", "swats", "muon", "learned"])
def test_a_saved_state_continues_bit_for_bit(name, dtype, learned, either_size, tmp_path):
    rule = learned() if name == "learned" else rules.RULES[name](lr=0.01)
    model, resumed = network(dtype), network(dtype)
    optimizer = TorchOptimizer([{"params": model.named_parameters(), "decay": "linear"}], rule, 12)
    train(model, optimizer, range(5))
    optimizer.eval()
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved")
    weights, state = torch.load(tmp_path / "saved", weights_only=True)
    loaded = TorchOptimizer(resumed.named_parameters(), rule, 12)
    resumed.load_state_dict(weights)
    loaded.load_state_dict(state)
    copied = copy.deepcopy((model, optimizer))
    for pair in (model, optimizer), (resumed, loaded), copied:
        pair[1].train()
        train(*pair, range(5, 12))
    assert_same(resumed, model, 0)
    assert_same(copied[0], model, 0)


def test_a_state_keeps_its_scope_and_slices_where_it_is_loaded(monkeypatch):
    for group in {}, {"clip_norm": 0.5}:
        monkeypatch.setattr(bundle, "SLICE", 16)
        model = network()
        optimizer = TorchOptimizer([{"params": [model[0].weight, model[3].weight]} | group], rules.Adam())
        resumed = copy.deepcopy(train(model, optimizer))
        monkeypatch.setattr(bundle, "SLICE", 60)  # As on a device that slices otherwise.
        loaded = TorchOptimizer([resumed[0].weight, resumed[3].weight], rules.Adam())
        loaded.load_state_dict(optimizer.state_dict())
        assert_same(train(resumed, loaded), train(model, optimizer), 0)


def test_a_loaded_state_takes_the_precision_of_its_new_model():
    models = []
    for build in partial(TorchOptimizer, rule=rules.Adam()), optim.Adam:
        model = network(torch.float32)
        optimizer = build(model.parameters())
        loaded = build(train(model, optimizer).double().parameters())
        loaded.load_state_dict(optimizer.state_dict())
        models.append(train(model, loaded))
    assert_same(*models, 1e-6)


def test_eval_shows_schedule_frees_average(either_size):
    ours, theirs = network(), network()
    optimizer, reference = (
        TorchOptimizer(ours.parameters(), rules.ScheduleFree()),
        AdamWScheduleFree(theirs.parameters()),
    )
    for mode in "train", "eval", "eval", "train":
        for model, each in (ours, optimizer), (theirs, reference):
            getattr(each, mode)()
            train(model, each, range(4 if mode == "train" else 0))
        assert_same(ours, theirs)


def test_other_rules_keep_weights_that_are_loaded_during_eval():
    model = network()
    optimizer = TorchOptimizer(model.named_parameters(), rules.Muon())
    train(model, optimizer)
    optimizer.eval()
    model.load_state_dict(network().state_dict())
    optimizer.train()
    assert_same(model, network(), 0)


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_a_learned_rule_steps_as_it_does_alone(learned, either_size, dtype, atol):
    rule, model, grads = learned(), network(dtype), []
    flat = nn.utils.parameters_to_vector
    state = rule.init(flat(model.parameters()).double()[None])
    optimizer = TorchOptimizer(model.parameters(), rule)
    train(model, optimizer, before_step=lambda model, step: grads.append(flat(x.grad for x in model.parameters())))
    for grad in grads:
        state = rule(state, grad.double()[None])
    assert_close(flat(model.parameters()).double(), state.params[0], rtol=0, atol=atol)
    assert (flat(model.parameters()) - flat(network().parameters())).norm() > 0.1
    assert rule.lstm.weights.dtype == torch.float64


def test_a_rule_may_remember_the_weights_it_is_given(either_size):
    class HeavyBall(rules.Rule):
        def remember(self, params, layout):
            return {"previous": params}

        def update(self, now, memory):
            return now.params - now.lr * now.grad + 0.9 * (now.params - memory["previous"]), {"previous": now.params}

    assert_follows(HeavyBall(), partial(optim.SGD, momentum=0.9))


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"lr": -1.0}, "lr=-1.0"),
        ({"decay": "cos"}, "cosine"),
        ({"decay": "cosine"}, "horizon"),
        ({"warmup": "untuned_linear"}, "beta2"),
        ({"betas": (0.9, 0.99)}, "no 'betas'"),
        ({"params": [("z", torch.zeros(2, dtype=torch.complex64))]}, "real"),
        ({"params": [("w", torch.zeros(2)), ("w", torch.zeros(2))]}, "same name"),
    ],
)
def test_a_bad_group_is_refused_and_not_kept(group, message):
    optimizer = TorchOptimizer(network().named_parameters(), rules.SGD())
    with pytest.raises(UserError, match=message):
        optimizer.add_param_group({"params": [("extra", torch.zeros(2))]} | group)
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(("betas", "message"), [(0.9, "pair"), ((0.9,), "pair"), ((0.9, 1.5), "beta2=1.5")])
def test_bad_betas_are_refused(betas, message):
    with pytest.raises(UserError, match=message):
        TorchOptimizer([{"params": network().parameters(), "betas": betas}], rules.Adam())


@pytest.mark.parametrize("other", [optim.Adam, partial(TorchOptimizer, rule=rules.Lion())])
def test_another_optimizers_state_is_refused(other):
    with pytest.raises(UserError, match="not saved by"):
        TorchOptimizer(network().parameters(), rules.Adam()).load_state_dict(other(network().parameters()).state_dict())


@pytest.mark.parametrize("switch", ["maximize", "amsgrad"])
def test_a_switch_of_torchs_that_the_rule_lacks_is_refused(switch):
    TorchOptimizer([{"params": network().parameters(), switch: False}], rules.Adam())
    with pytest.raises(UserError, match=f"has no '{switch}'"):
        TorchOptimizer([{"params": network().parameters(), switch: True}], rules.Adam())


def test_the_decay_of_a_weight_that_is_unfrozen_late_ends_with_the_others():
    weights = torch.zeros(2**16), torch.zeros(1)
    optimizer = TorchOptimizer(weights, rules.SGD(lr=1.0, decay="linear"), horizon=4)
    for step in range(6):
        weights[0].grad, weights[1].grad = torch.ones(2**16), torch.ones(1) if step >= 2 else None
        optimizer.step()
        saved = optimizer.state_dict()
        del saved["param_groups"][0]["steps_taken"]  # As earlier releases saved it.
        if step == 0:
            optimizer.load_state_dict(saved)
    assert (weights[0][0], weights[1]) == (-(1 + 0.75 + 0.5 + 0.25), -(0.5 + 0.25))


def test_a_refused_state_changes_nothing():
    weights = [torch.zeros(size) for size in (3, 4)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    other, optimizer = (TorchOptimizer([weight], rules.Momentum(lr=len(weight), momentum=0.5)) for weight in weights)
    other.step(), optimizer.step()
    with pytest.raises(UserError, match="other sizes"):
        optimizer.load_state_dict(other.state_dict())
    optimizer.step()
    assert weights[1].eq(-4 - 6).all()
