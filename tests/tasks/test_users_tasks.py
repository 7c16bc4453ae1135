import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from metaopt import memory
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizers import SGD, Adam, CoordinatewiseLSTM, Newton
from metaopt.tasks import DatasetEpisodes, DatasetFitting, Function, Quadratics
from metaopt.training import Exam, Lessons, Looped, Method, Trainer, on_each_step

pytestmark = pytest.mark.usefixtures("seeded_torch")
DRAWS = Draws.of(0, "", range(2))


def numbered(count=20, classes=2):
    return [(torch.tensor([float(n)]), n % classes) for n in range(count)]


def test_missing_splits_are_held_out_of_the_training_examples():
    parts = [x.inputs.flatten().tolist() for x in DatasetFitting(numbered()).splits.values()]
    assert list(map(len, parts)) == [12, 4, 4] and sorted(x for part in parts for x in part) == list(range(20))


@pytest.mark.parametrize(
    ("targets", "given", "loss"),
    [
        (torch.arange(6) % 3, None, functional.cross_entropy),
        (torch.randn(6).double(), None, lambda outputs, targets: (outputs[:, 0] - targets.float()).square().mean()),
        (torch.randn(6, 2), nn.L1Loss(), functional.l1_loss),
    ],
)
def test_the_final_loss_is_over_the_whole_split(targets, given, loss):
    inputs, model = torch.randn(6, 2), nn.Linear(2, 1 if targets.dtype == torch.float64 else targets.ndim % 2 + 2)
    task = DatasetFitting(*[TensorDataset(inputs, targets)] * 3, network=lambda *_: model, loss=given)
    found = Exam(task, "test", 2, steps=0)(Method(SGD()), [{"lr": 1.0}, {"lr": 2.0}]).metrics["final_loss"]
    torch.testing.assert_close(found, loss(model(inputs), targets).expand(2, 2))


def test_streams_dicts_strings_and_padding():
    class Words(IterableDataset):
        def __iter__(self):
            return ({"letters": torch.ones(n), "label": name} for n, name in enumerate(["owl", "cat", "ant"], 1))

    def padded(items):
        return pad_sequence([x["letters"] for x in items], batch_first=True), [x["label"] for x in items]

    task = DatasetFitting(Words(), Words(), [{"letters": torch.ones(3), "label": "owl"}], collate=padded)
    assert task.splits["train"].inputs.equal(torch.ones(3, 3).tril())
    assert [x.targets.tolist() for x in task.splits.values()] == [[2, 1, 0], [2, 1, 0], [2]]


def test_episodes_keep_classes_apart_and_examples_with_their_class():
    task, seen = DatasetEpisodes(numbered(40, 10), network=nn.Linear(1, 2), ways=2, shots=1, queries=3), []
    for split in task.splits:
        data = task.sample(Draws.of(0, split, range(30)), split).data
        numbers = torch.cat([data["support"], data["query"].view(30, 2, 3)], 2)
        assert (numbers.sort(2).values.diff() == 10).all()
        seen += (numbers % 10).unique().tolist()
    assert sorted(seen) == list(range(10))


class Huge(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        assert index == 0
        return torch.zeros(3, 224, 224), 0


@pytest.mark.parametrize(
    ("dataset", "arguments", "message"),
    [
        ([], {}, "is empty"),
        ("folder", {}, "Give a Dataset"),
        (numbered(2), {}, "too few"),
        (Huge(), {}, "Subset"),
        ([torch.ones(1)] * 5, {}, "has no targets"),
        ([(torch.ones(n), 0) for n in range(5)], {}, "cannot be stacked"),
        ([("text", 0)] * 5, {}, "a tensor is needed"),
        ([*numbered(), (torch.tensor([torch.nan]), 0)], {}, "Item 20 of the train data set holds NaN"),
        ([(torch.ones(1), -1)] * 5, {}, "negative"),
        (numbered(classes=3), {"outputs": 2}, "labels go up to 2"),
        (numbered(), {"loss": nn.CrossEntropyLoss(reduction="none")}, "single number"),
        ([(torch.ones(1), 0.5)] * 5, {"outputs": 3}, "cannot compare"),
    ],
)
def test_a_bad_data_set_is_explained(dataset, arguments, message):
    with pytest.raises(UserError, match=message):
        DatasetFitting(dataset, **arguments)


def bowl():
    return Function(lambda x, scale: (x - scale).square().sum(), lambda: torch.randn(3), lambda: torch.randn(3))


def test_a_function_has_its_own_problems_gradients_and_curvature():
    task = bowl()
    problems, params = task.sample(DRAWS, "train"), torch.randn(4, 3)
    centres = problems.data["problem"]
    assert not centres[0].equal(centres[1]) and centres.equal(task.sample(DRAWS, "train").data["problem"])
    gradient = task.gradient(params, {}, task.batch(problems, 0))[1]
    torch.testing.assert_close(gradient, 2 * (params - centres.repeat_interleave(2, 0)))
    assert Exam(task, "test", 2, 1).validate(Method(Newton())) < 1e-10
    assert Exam(task, "test", 2, 1).validate(Looped(torch.optim.SGD, lr=0.5)) < 1e-10


def test_a_function_can_be_staggered_and_scaled(tmp_path):
    method, trainer = Method(SGD(lr=0.01, learn=("lr",))), Trainer(updates=4, horizon=2, unroll=1, stagger=True)
    trainer.fit(bowl(), method, Adam(lr=0.1), tmp_path, lessons=Lessons(scaling=1.0))
    assert method.rule.current().lr > 0.012


@pytest.mark.parametrize(
    ("loss", "start"),
    [(torch.sum, lambda: [1.0]), (torch.sin, lambda: torch.ones(2)), (lambda x: 1.0, lambda: torch.ones(2))],
)
def test_a_bad_function_is_explained(loss, start):
    with pytest.raises(UserError, match="must give"):
        Function(loss, start)


def test_a_callback_sees_training_and_validation_and_changes_nothing(tmp_path):
    def fit(folder):
        return Trainer(updates=2, horizon=2).fit(bowl(), Method(SGD(learn=("lr",))), Adam(), folder).validation

    seen = []
    with on_each_step(lambda rule, step: seen.append((step.after.problems.split, step.after.step))):
        watched = fit(tmp_path / "watched")
    assert watched == fit(tmp_path / "plain")
    assert seen == [(split, step) for split in ("train", "train", "validation") for step in (1, 2)]


def test_what_cannot_fit_in_memory_is_refused_before_it_starts(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 2**30)
    task, method = Quadratics(1000), Method(CoordinatewiseLSTM())
    assert Trainer(updates=1, horizon=10**6, unroll=20, meta_batch=100).source(task, method).parameters
    for trainer in Trainer(updates=1, unroll=20, meta_batch=10**4), Trainer(updates=1, horizon=10**6):
        with pytest.raises(UserError, match=r"A meta-update needs at least .* has 1\.0 GiB"):
            trainer.source(task, method)
    with pytest.raises(UserError, match="One step of sgd needs"):
        Method(SGD()).bind(DatasetFitting(numbered(), batch_size=10**9))
    with pytest.raises(UserError, match="The optimizee needs"):
        DatasetFitting(numbered(), network=lambda *_: nn.Linear(2**14, 2**14))


def test_ignored_labels_count_in_no_score():
    inputs, labels, model = torch.randn(4001, 2), torch.randint(3, (4001,)), nn.Linear(2, 3)
    labels[10:2000], labels[-1] = -100, -100
    task = DatasetFitting(*[TensorDataset(inputs, labels)] * 3, network=lambda *_: model)
    found = Exam(task, "test", 1, steps=0)(Method(SGD())).metrics
    right = (model(inputs).argmax(1) == labels)[labels >= 0]
    assert found["final_loss"].item() == pytest.approx(functional.cross_entropy(model(inputs), labels).item())
    assert found["held_out_accuracy"].item() == pytest.approx(right.float().mean().item())
    assert task.criterion(torch.randn(1, 2, 3), torch.full((1, 2), -100)) == 0


def test_labels_that_teach_nothing_are_refused():
    tokens = torch.randint(5, (10, 4))
    with pytest.raises(UserError, match="shift them"):
        DatasetFitting([{"input_ids": x, "labels": x} for x in tokens])
    with pytest.raises(UserError, match="All labels of the test data set"):
        DatasetFitting(numbered(), test=[(torch.zeros(1), -100)])


def test_a_loss_may_take_derivatives_of_its_own():
    def loss(weights):
        x = torch.ones(2, requires_grad=True)
        return torch.autograd.grad((weights * x).square().sum(), x, create_graph=True)[0].sum()

    found = Exam(Function(loss, lambda: torch.ones(2)), "test", 2, steps=1)(Method(SGD(lr=0.125))).metrics["final_loss"]
    assert found.tolist() == [[1.0], [1.0]]


def test_problems_of_several_sizes_are_refused():
    task = Function(
        lambda weights, x: (weights * x).sum(), lambda: torch.ones(1), lambda: torch.randn(20).relu().unique()
    )
    with pytest.raises(UserError, match="differ in shape"):
        task.sample(Draws.of(0, "", range(9)), "test")


def test_lists_of_numbers_in_a_dict_are_tensors():
    rows = [{"input": [1.0, 2.0, float(n)], "label": n % 2} for n in range(5)]
    assert DatasetFitting(rows, rows, rows, network=nn.Linear(3, 2)).splits["test"].inputs["input"][4].tolist() == [
        1,
        2,
        4,
    ]


def test_episodes_refuse_a_named_class_in_two_splits():
    named = [(x, f"c{n}") for x, n in numbered(40, 20)]
    with pytest.raises(UserError, match="train and test splits in these data sets share classes"):
        DatasetEpisodes(named, test=named)
