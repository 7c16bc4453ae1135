from functools import partial

import pytest
from torch.nn.functional import normalize

from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.learners import NearestNeighbor
from metaopt.optimizees import MLP
from metaopt.optimizers import SGD, Adam
from metaopt.tasks import Quadratics
from metaopt.training import Exam, Method, Start, Trainer, Truncated

pytestmark = pytest.mark.usefixtures("seeded_torch")


def starts(task, start, seed=0):
    start.bind(task, seed)
    return start(task, task.sample(Draws.of(0, "test", range(3)), "test"))[0]


def test_random_starts_differ_and_a_learned_one_is_shared(make_episodes):
    task = make_episodes()
    assert len(starts(task, Start()).unique(dim=0)) == 3
    assert len(starts(task, Start(learned=True)).unique(dim=0)) == 1
    assert not starts(task, Start(learned=True), seed=1).equal(starts(task, Start(learned=True)))


def test_a_zero_head_leaves_the_other_layers(make_episodes):
    task = make_episodes()
    whole, cleared = (task.layout.unflatten(starts(task, Start(head=head))) for head in ("network", "zero"))
    for name, x in cleared.items():
        assert x.equal(0 * x if name.startswith("head") else whole[name])


def test_class_means_on_raw_pixels_are_the_nearest_mean_by_cosine(make_episodes):
    task = make_episodes(noise=0.9, network=partial(MLP, depth=0))
    problems = task.sample(Draws.of(0, "test", range(8)), "test")
    support, query = (normalize(problems.data[part].flatten(2), dim=2) for part in ("support", "query"))
    cosines = query @ normalize(support.view(8, 3, 2, -1).mean(2), dim=2).mT
    logits = task.optimizee(*Start(head="class_means")(task, problems), problems.data["query"], False)[0]
    assert logits.argmax(2).equal(cosines.argmax(2))


def test_a_pretrained_start_with_class_means_answers_as_its_learner(make_episodes, tmp_path):
    task, learner = make_episodes(noise=0.7, batch_norm="frozen"), NearestNeighbor(class_means=True)
    Trainer(updates=5, validation_tasks=1).fit(task, learner, Adam(), tmp_path)
    method, exam = Method(SGD(), Start(pretrained=True, head="class_means")), Exam(task, "test", 20, steps=0)
    method.bind(task)
    method.start.adopt(learner.embedding)
    assert exam(method).metrics["accuracy"].equal(exam(learner).metrics["accuracy"])


def test_maml_learns_to_adapt_and_is_at_chance_before_it_does(make_episodes, tmp_path):
    task = make_episodes(side=4, counts=(6,) * 100, network=partial(MLP, activation="relu", init_std=None))
    method, exam = Method(SGD(lr=0.2), Start(learned=True)), Exam(task, "test", 400, steps=2)
    method.bind(task)
    untrained = exam(method).metrics["accuracy"].mean()
    trainer = Trainer(updates=60, horizon=2, meta_batch=8, validation_tasks=1)
    trainer.fit(task, method, Adam(lr=0.02), tmp_path, Truncated("query", "last", second_order=True))
    before, _, after = exam(method, detailed=True).curves["accuracy"][:, 0].T
    assert abs(before.mean() - 1 / 3) < 4 * before.std() / 400**0.5
    assert after.mean() > untrained + 0.2


@pytest.mark.parametrize("arguments", [{"pretrained": True}, {"head": "zero"}])
def test_few_shot_starts_are_refused_elsewhere(arguments):
    with pytest.raises(UserError, match="Only few-shot tasks"):
        Start(**arguments).bind(Quadratics(), 0)


def test_frozen_statistics_need_pretraining(make_episodes):
    with pytest.raises(UserError, match="frozen needs a pre-trained start"):
        Start(learned=True).bind(make_episodes(batch_norm="frozen"), 0)
