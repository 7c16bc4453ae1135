import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.nn.utils import vector_to_parameters

from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.learners import LEARNERS, MatchingNet, MatchingNetFCE, NearestNeighbor, ProtoNet
from metaopt.optimizees import MLP
from metaopt.optimizers import Adam
from metaopt.tasks import Quadratics
from metaopt.training import Checkpoint, Exam, Trainer

pytestmark = pytest.mark.usefixtures("seeded_torch")
cosine = partial(cosine_similarity, dim=-1)


@pytest.mark.parametrize(
    ("learner", "logit"),
    [
        (ProtoNet(), lambda query, shots: -(query - shots.mean(0)).square().sum()),
        (MatchingNet(), lambda query, shots: cosine(query, shots).sum()),
        (NearestNeighbor(), lambda query, shots: cosine(query, shots).max()),
        (NearestNeighbor(class_means=True), lambda query, shots: cosine(query, sum(x / x.norm() for x in shots))),
    ],
)
def test_logits_follow_their_definitions(learner, logit):
    support, query = torch.randn(2, 3, 4, 6), torch.randn(2, 5, 6)
    expected = torch.tensor([[[logit(x, shots) for shots in support[n]] for x in query[n]] for n in range(2)])
    torch.testing.assert_close(learner.logits(support, query).log_softmax(2), expected.log_softmax(2))


def test_full_context_embeddings_follow_their_equations(make_episodes):
    learner, support, query = MatchingNetFCE(), torch.randn(2, 3, 2, 6), torch.randn(2, 4, 6)
    learner.bind(make_episodes(network=partial(MLP, width=6)))
    found = learner.logits(support, query)

    def read(images, suffix):
        cell, state = nn.LSTMCell(6, 6), None
        cell.load_state_dict({name: getattr(learner.context, name + suffix) for name in cell.state_dict()})
        return torch.stack([(state := cell(x, state))[0] for x in images])

    for episode, number in itertools.product(range(2), range(4)):
        e, x = support[episode].flatten(0, 1), query[episode, number]
        s = e + read(e, "_l0") + read(e.flip(0), "_l0_reverse").flip(0)
        r, h, c = s.mean(0), torch.zeros(6), torch.zeros(6)
        for _ in range(3):
            o, c = learner.reader(torch.cat([x, r]), (h, c))
            h = o + x
            r = (s @ h).softmax(0) @ s
        torch.testing.assert_close(found[episode, number], cosine(h, s).view(3, 2).sum(1))


def body_of(task, learner):
    body = nn.Sequential(*copy.deepcopy(task.optimizee.module).children())[:-1]
    vector_to_parameters(learner.embedding.params[0].detach().clone(), body.parameters())
    return body


def test_a_training_episode_equals_a_plain_protonet(make_episodes):
    task, learner, draws = make_episodes(), ProtoNet(train_ways=99, train_shots=3), Draws.of(0, "train", range(1))
    learner.bind(task)
    body, data = body_of(task, learner), task.sample(draws, "train", task.size._replace(ways=12, shots=3)).data
    support, query = body(torch.cat([data["support"][0], data["query"][0]])).chunk(2)
    expected = cross_entropy(-torch.cdist(query, support.view(12, 3, -1).mean(1)).square(), data["query_labels"][0])
    found = learner.loss(task, draws)
    (found + expected).backward()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    grad = torch.cat([x.grad.flatten() for x in body.parameters()])
    assert (learner.embedding.params.grad - grad).norm() < 1e-3 * grad.norm()
    for name in "running_mean", "running_var":
        torch.testing.assert_close(learner.embedding.statistics[f"block4.norm.{name}"][0], getattr(body[3].norm, name))


@pytest.mark.parametrize("weight", [0.0, 2.0])
def test_pretraining_classifies_all_training_classes(make_episodes, weight):
    task, draws = make_episodes(), Draws.of(0, "train", range(1))
    learner = NearestNeighbor(train_ways=4, train_shots=2, neighbor_loss=weight)
    learner.bind(task)
    data = task.sample(draws, "train", task.size._replace(ways=4, queries=0)).data
    features, labels = body_of(task, learner)(data["support"][0]), data["classes"][0].repeat_interleave(2)
    odds = (10 * cosine(features[:, None], features)).exp().detach()
    picks_its_twin = torch.stack([odds[n, n ^ 1] / (odds[n].sum() - odds[n, n]) for n in range(8)])
    expected = cross_entropy(learner.classifier(features), labels) - weight * picks_its_twin.log().mean()
    assert learner.classifier.out_features == 12
    torch.testing.assert_close(learner.loss(task, draws), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", LEARNERS)
def test_each_learns_to_ignore_clutter_and_scores_the_same_reloaded(make_episodes, tmp_path, name):
    network = partial(MLP, width=8, activation="tanh", init_std=None)
    task = make_episodes(side=4, noise=0.05, counts=(6,) * 60, network=network)
    for images in task.images.values():
        images[:, 1:] = torch.randint_like(images[:, 1:], 256)  # Only the top line tells the class.
    learner, exam = LEARNERS[name](train_ways=20), Exam(task, "test", 200, steps=0)
    learner.bind(task)
    untrained = exam.validate(learner)
    Trainer(updates=100, validation_tasks=1).fit(task, learner, Adam(lr=0.02), tmp_path)
    assert exam.validate(learner) < untrained / 2
    assert exam(Checkpoint.read(tmp_path).model(task)).metrics["query_loss"].equal(exam(learner).metrics["query_loss"])


def test_an_embedding_with_nothing_to_train_is_scored_as_it_is(make_episodes, tmp_path):
    task = make_episodes(network=partial(MLP, depth=0))
    standing = Trainer(updates=5).fit(task, ProtoNet(), Adam(), tmp_path)
    assert (standing.status, standing.updates, standing.validation) == ("finished", 0, 0)


def test_what_a_learner_cannot_do_is_refused(make_episodes):
    without_head = nn.Sequential(nn.Conv2d(1, 3, 16), nn.Flatten())
    for task, learner, message in [
        (Quadratics(), ProtoNet(), "labels few-shot episodes"),
        (make_episodes(), ProtoNet(train_shots=6), "has 8 images, and an episode needs 9"),
        (make_episodes(), NearestNeighbor(train_shots=1, neighbor_loss=1), "two images of each class"),
        (make_episodes(network=without_head), ProtoNet(), "last layer is a trainable nn.Linear"),
    ]:
        with pytest.raises(UserError, match=message):
            Trainer(updates=1).source(task, learner)


@pytest.mark.parametrize("batch_norm", ["support", "transductive"])
def test_a_learners_own_layers_are_scored_in_evaluation_mode_and_remember_nothing(make_episodes, batch_norm):
    class Normed(ProtoNet):
        def build(self, task, features):
            self.own = torch.nn.Sequential(torch.nn.BatchNorm1d(features), torch.nn.Dropout())

        def logits(self, support, query):
            seen.append((query[0], self.own(query[0])))
            return super().logits(support, query)

    task, model, seen = make_episodes(batch_norm=batch_norm), Normed(), []
    model.bind(task)
    Exam(task, "test", 1, 0)(model)
    given, found = seen[0]
    moments = (None, None) if task.transductive else (torch.zeros(16), torch.ones(16))
    torch.testing.assert_close(found, torch.nn.functional.batch_norm(given, *moments, training=task.transductive))
    assert model.own[1].training and model.own[0].track_running_stats and not model.own[0].running_mean.any()
