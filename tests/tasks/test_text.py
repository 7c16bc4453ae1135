import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.tasks import Text


@pytest.fixture
def task(tmp_path):
    (tmp_path / "counting").write_bytes(bytes(range(200)))
    return Text(nn.Embedding(256, 256), tmp_path / "counting", context=4, batch_size=500)


def test_each_byte_is_followed_by_the_next_of_its_own_split(task):
    for split, span in {"train": range(160), "validation": range(160, 180), "test": range(180, 200)}.items():
        inputs, labels, _ = task.batch(task.sample(Draws.of(0, split, range(3)), split), 0)
        assert torch.equal(labels, inputs + 1) and (inputs.diff() == 1).all()
        assert torch.cat([inputs, labels]).unique().tolist() == list(span)


def test_the_final_loss_counts_each_byte_once(task):
    draws = Draws.of(0, "test", range(2))
    params, read = task.initial_params(draws), torch.arange(180, 196)
    expected = torch.stack([cross_entropy(row.view(256, 256)[read], read + 1) for row in params])
    torch.testing.assert_close(task.metrics(params, {}, task.sample(draws, "test"))["final_loss"], expected)


def test_the_default_text_is_english_and_long():
    text = bytes(Text().text["train"].tolist())
    assert len(text) > 200_000 and text.count(b" the ") > 1000


def test_a_short_or_missing_text_is_refused(tmp_path):
    (tmp_path / "empty").touch()
    for name, reason in ("empty", "need 650"), ("absent", "is not a file"):
        with pytest.raises(UserError, match=reason):
            Text(path=tmp_path / name)
