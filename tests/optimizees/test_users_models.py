"""Models that were not written for metaopt, against torch's own loop and finite differences."""

import copy
import logging
import math
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import metaopt
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.learners import ProtoNet
from metaopt.optimizers import SGD, Adam, CoordinatewiseLSTM, Grouped, MetaLSTM
from metaopt.tasks import DatasetEpisodes, DatasetFitting
from metaopt.training import Checkpoint, Exam, Method, Reptile, Start, Trainer, Truncated, on_each_step

pytestmark = pytest.mark.usefixtures("seeded_torch")
INPUTS = {
    "images": lambda: torch.rand(3, 8, 8),
    "sequences": lambda: torch.randn(3, 4),
    "tokens": lambda: torch.randint(9, (3,)),
    "text": lambda: {"input_ids": torch.randint(1, 9, (3,)), "attention_mask": torch.tensor([1, 1, 0])},
}


class Classifier(nn.Module):
    """Its head comes first, a layer is never used, and it ends with a softmax."""

    def __init__(self, body, run=lambda body, x: body(x)):
        super().__init__()
        self.out, self.body, self.unused, self.run = nn.Linear(12, 2), body, nn.Linear(1, 1), run

    def forward(self, x):
        return self.out(self.run(self.body, x).flatten(1)).log_softmax(1)


def shared():
    twice, tied, frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
    tied.weight = twice.weight
    return Classifier(nn.Sequential(twice, nn.Tanh(), tied, frozen, twice))


def normed():
    with warnings.catch_warnings(action="ignore"):  # The old form is deprecated, and common.
        layers = nn.utils.weight_norm(nn.Linear(4, 4)), parametrizations.weight_norm(nn.Linear(4, 4))
    return Classifier(nn.Sequential(*layers, nn.BatchNorm1d(3), nn.LayerNorm(4), nn.Hardsigmoid()))


def padded():
    table = nn.Embedding(9, 4, padding_idx=-1)
    return Classifier(table, lambda body, x: body(x.clamp(max=3) + 5))


def mobilenet():
    from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

    return MobileNetV3([InvertedResidualConfig(8, 3, 8, 8, True, "HS", 1, 1, 1.0)], 4, num_classes=2, dropout=0)


def vit():
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 4, "depth": 1}
    return pytest.importorskip("timm").create_model("test_vit", num_classes=2, **sizes)


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=9, max_position_embeddings=3, initializer_range=0.3, **sizes, **dropout)
    return transformers.BertForSequenceClassification(config)


MODELS = {
    "shared": (shared, "sequences"),
    "normed": (normed, "sequences"),
    "lstm": (lambda: Classifier(nn.LSTM(4, 4, batch_first=True), lambda body, x: body(x)[0]), "sequences"),
    "attention": (lambda: Classifier(nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)), "sequences"),
    "sparse": (lambda: nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.Flatten(), nn.Linear(6, 2, False)), "tokens"),
    "padded": (padded, "tokens"),
    "torchvision": (mobilenet, "images"),
    "timm": (vit, "images"),
    "transformers": (bert, "text"),
}


def data(kind):
    return [[(INPUTS[kind](), n % 2) for n in range(8)]] * 3


def episodes(network, kind="sequences"):
    return DatasetEpisodes(*data(kind), network=network, ways=2, shots=2, queries=2)


@pytest.mark.parametrize("name", MODELS)
def test_sgd_equals_torchs_and_leaves_the_model_alone(name):
    make, kind = MODELS[name]
    model, steps = make().double(), []
    before = copy.deepcopy(model.state_dict())
    task = DatasetFitting(*data(kind), network=lambda *_: model, batch_size=4)
    with on_each_step(lambda _, step: steps.append(step)):
        Exam(task, "test", problems=2, steps=2)(Method(SGD(lr=0.1)))
    torch.testing.assert_close(model.state_dict(), before)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, step in enumerate(steps):
        inputs, labels, _ = task.batch(step.after.problems, number)
        outputs = model(**{k: x[1] for k, x in inputs.items()}).logits if kind == "text" else model(inputs[1])
        optimizer.zero_grad()
        functional.cross_entropy(outputs, labels[1]).backward()
        optimizer.step()
    expected = torch.cat([x.flatten() for x in model.parameters() if x.requires_grad])
    torch.testing.assert_close(steps[1].after.state.params[1], expected)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "padded"])  # Padding has a slope, but no gradient.
def test_maml_equals_finite_differences_without_warnings(name):
    make, kind = MODELS[name]
    task, method = episodes(lambda *_: make(), kind).to("cpu", torch.float64), Method(SGD(lr=0.1), Start(learned=True))
    source = Trainer(updates=1, horizon=1, meta_batch=2).source(task, method, Truncated("query", "last", True))
    start = method.start.weights.params.detach()
    direction, origin = torch.randn_like(start), start.clone()

    def at(distance):
        source.batches = 0
        start.copy_(origin + distance * direction)
        return source()

    with warnings.catch_warnings(action="error"):
        slope = (at(0).values[0] * direction).sum()
    torch.testing.assert_close(slope, (at(1e-8).loss - at(-1e-8).loss) / 2e-8, rtol=1e-4, atol=1e-6)


METHODS = {
    "anil": lambda: (Method(Grouped(rules={"head.*": SGD()}), Start(True, head="class_means")), Truncated("query")),
    "meta_lstm": lambda: (Method(MetaLSTM(width=2), Start(learned=True)), Truncated("query")),
    "lstm": lambda: (Method(CoordinatewiseLSTM(width=2)), Truncated()),
    "reptile": lambda: (Method(Adam(), Start(learned=True)), Reptile()),
    "protonet": lambda: (ProtoNet(), None),
}


@pytest.mark.parametrize("name", ["shared", "transformers"])
def test_other_methods_train_and_reload(name, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    make, kind = MODELS[name]
    task = episodes(lambda *_: make(), kind)
    for label, method in METHODS.items():
        (model, estimator), exam = method(), Exam(task, "test", 2, 1)
        with metaopt.backend("reference"):
            standing = Trainer(updates=1, horizon=1, validation_tasks=1).fit(
                task, model, Adam(), tmp_path / label, estimator
            )
            assert not standing.skipped and math.isfinite(standing.validation)
            torch.testing.assert_close(exam(Checkpoint.read(tmp_path / label).model(task)), exam(model))


def test_the_head_is_the_last_layer_to_run_and_features_are_what_it_is_given():
    model, learner = shared(), ProtoNet()
    learner.bind(task := episodes(lambda *_: model))
    inputs = torch.randn(1, 5, 3, 4)
    assert task.layout.head == ("out.weight", "out.bias")
    torch.testing.assert_close(learner.embed(task, inputs, train=False)[0], model.body(inputs[0]).flatten(1))


def test_a_function_keeps_its_own_initialisation_and_a_module_warns_that_it_does_not(caplog, monkeypatch):
    def network(*_):
        model = nn.Sequential(nn.Flatten(), nn.Linear(12, 8), nn.LazyLinear(2))
        nn.init.constant_(model[1].weight, 5)
        return model

    monkeypatch.setattr(logging.getLogger("metaopt"), "propagate", True)
    for given, kept in (network, True), (network(), False):
        task = episodes(given)
        first, second = task.initial_params(Draws.of(0, "", range(2)))
        assert (first[:96] == 5).all() == kept and not first[-18:].equal(second[-18:])
        assert ("scale of 1.weight from 5" in caplog.text) != kept


@pytest.mark.parametrize(
    ("network", "kind", "message"),
    [
        (lambda *_: shared().bfloat16(), "sequences", "precision=bfloat16"),
        (lambda *_: shared().requires_grad_(False), "sequences", "no trainable weights"),
        (lambda *_: Classifier(nn.Linear(4, 4), partial(checkpoint, use_reentrant=False)), "sequences", "checkpoint"),
        (lambda *_: Classifier(nn.Embedding(9, 4, max_norm=0.1)), "tokens", "overwrites body.weight"),
        (lambda *_: Classifier(nn.EmbeddingBag(9, 12)), "tokens", "no second derivative"),
        (lambda *_: nn.Linear(5, 2), "sequences", "cannot read a batch"),
        (lambda *_: nn.Linear(4, 2), "sequences", "an episode has 2 classes"),
        (lambda *_: nn.Linear(10**7, 10**7), "sequences", "memory"),
        (lambda *_: None, "sequences", "Give an nn.Module"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(network, kind, message):
    with pytest.raises(UserError, match=message):
        Trainer(updates=1).source(episodes(network, kind), Method(SGD(), Start(True)), Truncated(second_order=True))


class Siamese(nn.Module):
    """Its backbone stays in evaluation mode, by a `train` that returns nothing, and its norm runs twice."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.BatchNorm1d(3).requires_grad_(False)
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(24, 2)
        self.backbone.running_mean.fill_(-2)

    def train(self, mode=True):
        super().train(mode)
        self.backbone.eval()

    def forward(self, x):
        return self.head(torch.cat([self.norm(self.backbone(x)) for _ in range(2)], 1).flatten(1))


def test_statistics_are_measured_anew_only_where_training_changes_them():
    optimizee, inputs = DatasetFitting(*data("sequences"), network=Siamese()).optimizee, torch.randn(1, 9, 3, 4)
    found = optimizee.fresh_statistics(
        optimizee.initial_params(Draws.of(0, "", range(1))), optimizee.initial_buffers(), inputs
    )
    torch.testing.assert_close(found["backbone.running_mean"], optimizee.initial_buffers()["backbone.running_mean"])
    seen = optimizee.module.backbone(inputs[0])
    torch.testing.assert_close(found["norm.running_mean"][0], seen.mean((0, 2)))
    torch.testing.assert_close(found["norm.running_var"][0], seen.var((0, 2)))


def test_a_layer_behind_a_closure_is_refused():
    model = Classifier(nn.Linear(4, 4))
    model.run = lambda _, x: model.body(x)
    with pytest.raises(UserError, match=r"body\.weight through a closure"):
        episodes(model)
    assert model.body.weight.grad is None


def test_buffers_come_from_the_same_build_as_the_weights():
    def build(*_):
        return Classifier(nn.Sequential(parametrizations.spectral_norm(nn.Linear(4, 4)), nn.LazyBatchNorm1d()))

    task = episodes(build)
    params, buffers = Start()(task, task.sample(Draws.of(0, "", range(3)), "test"))
    weights = task.layout.unflatten(params)["body.0.parametrizations.weight.original"]
    u, v = (buffers[f"body.0.parametrizations.weight.0._{name}"] for name in "uv")
    torch.testing.assert_close(
        torch.einsum("pi,pij,pj->p", u, weights, v), torch.linalg.matrix_norm(weights, 2), rtol=0.05, atol=0
    )


@pytest.mark.parametrize("trained", [False, True])
def test_a_reset_leaves_the_statistics_of_a_backbone_in_evaluation_mode(trained):
    model = Siamese()
    model.backbone.requires_grad_(trained)
    task = DatasetFitting(*data("sequences"), network=model)
    assert task.buffers_for(Draws.of(0, "", range(2)))["backbone.running_mean"].eq(-2).all()


def test_dropout_behind_a_closure_is_refused():
    model = Classifier(nn.Dropout())
    model.run = lambda _, x: model.body(x)
    with pytest.raises(UserError, match="body through a closure"):
        episodes(model)
