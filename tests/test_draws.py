import pytest
import torch

from metaopt.draws import Draws


@pytest.mark.parametrize("few", [0, 2**10], ids=["torch", "numpy"])
def test_the_bits_are_splitmix64s(monkeypatch, few):
    """The reference generator's first outputs from the seed 0. It adds the increment before it mixes."""
    monkeypatch.setattr("metaopt.draws._FEW", few)
    expected = [0, 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert Draws(torch.tensor([0])).integers(2**62, 4).tolist() == [[x % 2**62 for x in expected]]
