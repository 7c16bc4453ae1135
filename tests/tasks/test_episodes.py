import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils import vector_to_parameters

from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.learners import LEARNERS
from metaopt.optimizees import MLP, Conv4
from metaopt.optimizers import SGD, MetaLSTM
from metaopt.tasks.image_episodes import ImageEpisodes
from metaopt.training import Exam, Method, Start

pytestmark = pytest.mark.usefixtures("seeded_torch")


def sample(task, count, split="test", seed=0):
    return task.sample(Draws.of(seed, "episodes", range(count)), split)


def numbers_of(task, images, split="test"):
    """Finds each image among the split's by its pixels."""
    stored = task.images[split].flatten(1).double() / 255
    distance, numbers = torch.cdist(images.flatten(2).double(), stored[None]).min(2)
    assert distance.max() < 1e-5
    return numbers


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_images_are_of_their_labels_class_and_never_repeat(make_episodes, split):
    counts = (5, 9, 6, 12, 5)
    task = make_episodes(counts=counts, side=4, network=MLP)
    data, owner = sample(task, 200, split).data, torch.arange(5).repeat_interleave(torch.tensor(counts))
    numbers = torch.cat([numbers_of(task, data[part], split) for part in ("support", "query")], 1)
    labels = torch.cat([data["support_labels"], data["query_labels"]], 1)
    assert owner[numbers].equal(data["classes"].gather(1, labels))
    assert all(len(row.unique()) == 15 for row in numbers)
    assert all(len(row.unique()) == 3 for row in data["classes"])
    assert len(numbers[:, :6].unique()) == len(numbers[:, 6:].unique()) == sum(counts)


def test_every_order_of_classes_is_equally_likely(make_episodes):
    classes = sample(make_episodes(counts=(5,) * 4, side=4, network=MLP), 4800).data["classes"]
    counts = classes.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 4 * 3 * 2
    assert ((counts - 200) ** 2 / 200).sum() < 50  # The 99.9% point of χ² with 23 degrees of freedom.


def test_an_episode_depends_on_its_seed_and_number_alone(make_episodes):
    task = make_episodes(flip=True, shift=2)
    together = sample(task, 4, "train").data
    alone = task.sample(Draws.of(0, "episodes", range(2, 3)), "train").data
    assert all(alone[name][0].equal(x[2]) for name, x in together.items())
    assert len(together["support"].unique(dim=0)) == 4
    assert not sample(task, 4, "train", seed=1).data["support"].equal(together["support"])


@pytest.mark.parametrize(("ways", "shots", "queries", "side", "steps"), [(2, 1, 7, 16, 0), (7, 3, 1, 36, 3)])
def test_sizes_are_independent(make_episodes, ways, shots, queries, side, steps):
    task = make_episodes(ways=ways, shots=shots, queries=queries, side=side, train_shots=4, train_queries=2)
    for split, sizes in ("test", (shots, queries)), ("train", (4, 2)):
        data = sample(task, 2, split).data
        assert [data[part].shape for part in ("support", "query")] == [(2, ways * n, 1, side, side) for n in sizes]
    assert task.layout.shapes["head.weight"] == (ways, 16 * (side // 16) ** 2)
    assert Exam(task, "test", 2, steps)(Method(SGD()), detailed=True).curves["accuracy"].shape == (2, 1, steps + 1)


def test_augmentation_mirrors_and_moves_training_images_only(make_episodes):
    plain, augmented = (make_episodes(side=4, network=MLP, **x) for x in ({}, {"flip": True, "shift": 1}))
    assert sample(plain, 3).data["query"].equal(sample(augmented, 3).data["query"])
    before, after = (sample(task, 40, "train").data["query"].flatten(0, 2) for task in (plain, augmented))
    moves = itertools.product((before, before.flip(2)), (-1, 0, 1), (-1, 0, 1))
    matches = torch.stack([(pad(x, [right, -right, down, -down]) == after).all((1, 2)) for x, down, right in moves])
    assert matches.any(0).all() and matches.any(1).all()


def test_support_batches_are_drawn_anew_with_their_labels(make_episodes):
    task = make_episodes(batch_size=4)
    problems = sample(task, 5)
    support, seen = numbers_of(task, problems.data["support"]), []
    for step in range(20):
        batch = task.batch(problems, step)
        seen.append(numbers := numbers_of(task, batch.inputs))
        assert (numbers // 8).equal(problems.data["classes"].gather(1, batch.labels))
        assert all(len(row.unique()) == 4 for row in numbers)
    assert all(row.unique().equal(own.unique()) for row, own in zip(torch.cat(seen, 1), support, strict=True))


@pytest.mark.parametrize("split", ["train", "validation", "test"])
@pytest.mark.parametrize(
    ("counts", "message"),
    [((8, 8), "The {} split has 2 classes, and an episode needs 3"), ((8, 4, 8), "'.*1' of the {} split has 4 .* 5")],
)
def test_a_small_split_is_refused_with_its_counts(make_episodes, split, counts, message):
    small = make_episodes(counts=counts, ways=2, queries=1).splits[split]
    with pytest.raises(UserError, match=message.format(split)):
        ImageEpisodes(make_episodes().splits | {split: small}, ways=3, shots=2, queries=3)


@pytest.mark.parametrize("batch_norm", ["support", "transductive", "frozen"])
def test_scoring_equals_a_torch_loop_that_forgets_each_episode(make_episodes, batch_norm):
    task = make_episodes(batch_norm=batch_norm, network=partial(Conv4, filters=16, momentum=0.9))
    method, problems = Method(SGD(lr=0.05), Start(pretrained=True)), sample(task, 3)
    method.bind(task)
    method.load_state_dict(method.state_dict())  # Its random weights will do as trained ones.
    method.solve(task, sample(task, 2, seed=1), 2, [{}], False)
    found, data = method.solve(task, problems, 3, [{}], False).metrics, problems.data
    for row in range(3):
        network = Conv4((1, 16, 16), 3, filters=16, momentum=0.9).train(batch_norm != "frozen")
        vector_to_parameters(method.start.weights.params[0].clone(), network.parameters())
        optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
        for _ in range(3):
            optimizer.zero_grad()
            cross_entropy(network(data["support"][row]), data["support_labels"][row]).backward()
            optimizer.step()
        logits, labels = network.train(batch_norm == "transductive")(data["query"][row]), data["query_labels"][row]
        assert found["query_loss"][row].item() == pytest.approx(cross_entropy(logits, labels).item(), rel=1e-3)
        assert found["accuracy"][row] == (logits.argmax(1) == labels).float().mean()


@pytest.mark.parametrize("batch_norm", ["support", "transductive"])
@pytest.mark.parametrize("name", ["sgd", "meta_lstm", *LEARNERS])
def test_a_query_affects_the_others_only_if_the_score_says_transductive(make_episodes, name, batch_norm):
    methods = {"sgd": Method(SGD(lr=0.1)), "meta_lstm": Method(MetaLSTM(), Start(learned=True, head="class_means"))}
    task, solver = make_episodes(batch_norm=batch_norm), methods.get(name) or LEARNERS[name]()
    solver.bind(task)
    exam = Exam(task, "test", 2, steps=1)
    transductive, weights = exam.score(exam(solver))["transductive"], copy.deepcopy(solver.state_dict())
    answers, judge, problems = [], task.judge, sample(task, 2)
    task.judge = lambda logits, problems: answers.append(logits) or judge(logits, problems)
    for _ in range(2):
        solver.solve(task, problems, 2, [{}], False)
        problems.data["query"][:, 1:] = torch.rand(2, 8, 1, 16, 16)
        problems.data["support"][1] = 0.5
    assert transductive == (batch_norm == "transductive")
    assert torch.allclose(answers[0][0, 0], answers[1][0, 0], rtol=1e-6, atol=1e-7) != transductive
    assert all(x.equal(weights[key]) for key, x in solver.state_dict().items())


@pytest.mark.parametrize("name", ["sgd", "protonet"])
@pytest.mark.parametrize("own", [False, True])
def test_transductive_scoring_leaves_dropout_off(make_episodes, name, own):
    def network(shape, outputs, dropout):
        if own:
            return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(256, outputs))
        return Conv4(shape, outputs, filters=16, dropout=dropout)

    def scores(dropout):
        task = make_episodes(batch_norm="transductive", network=partial(network, dropout=dropout))
        solver = Method(SGD()) if name == "sgd" else LEARNERS[name]()
        solver.bind(task)
        return Exam(task, "test", 3, steps=0)(solver).metrics["query_loss"]

    torch.testing.assert_close(scores(0.5), scores(0.0), rtol=1e-4, atol=1e-5)


def test_batch_norm_without_running_statistics_cannot_pass_for_non_transductive(make_episodes):
    network = nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), nn.Flatten(), nn.Linear(256, 3))
    with pytest.raises(UserError, match=r"layer '0' keeps no running statistics.*batch_norm=transductive"):
        make_episodes(network=network)
    assert make_episodes(network=network, batch_norm="transductive").transductive


@pytest.mark.parametrize("start", [{}, {"learned": True}, {"head": "zero"}])
def test_accuracy_before_adapting_is_chance(make_episodes, start):
    task, method = make_episodes(side=4, network=partial(MLP, init_std=1.0)), Method(SGD(), Start(**start))
    method.bind(task)
    exam = Exam(task, "test", 1000, steps=0)
    score = exam.score(exam(method))
    assert score["accuracy"] == pytest.approx(1 / 3, abs=2 * score["ci95"] + 1e-6)
