"""`TorchOptimizer` under other people's training loops, straight through and resumed."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from metaopt.optimizers import AdamW
from metaopt.optimizers.adapter import TorchOptimizer

OURS, TORCHS = partial(TorchOptimizer, rule=AdamW(lr=0.01)), partial(torch.optim.AdamW, lr=0.01)
EXAMPLES = [
    {"x": x[:3], "labels": x[3:]}
    for x in torch.randn(16, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
]


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


def assert_all_trained_alike(expected, *models):
    assert not torch.equal(expected.layers[0].weight, Regression().layers[0].weight)
    for model in models:
        assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    def fit(build, epochs, checkpoint=None):
        class Module(Regression, lightning.LightningModule):
            def training_step(self, batch):
                return self(**batch)

            def configure_optimizers(self):
                optimizer = build(self.parameters())
                scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        trainer = lightning.Trainer(
            accelerator="cpu",
            plugins=LightningEnvironment(),
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=tmp_path,
        )
        model = Module()
        trainer.fit(model, torch.utils.data.DataLoader(EXAMPLES, 2), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model

    fit(OURS, 1)
    resumed = fit(OURS, 2, tmp_path / "last.ckpt")
    assert_all_trained_alike(fit(TORCHS, 2), fit(OURS, 2), resumed)


def test_hugging_face_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

    def fit(build, folder, checkpoint=None):
        model = Regression()
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=8,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            warmup_steps=2,
            save_steps=4,
            eval_strategy="epoch",
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        optimizers = build(model.parameters()), None
        trainer = transformers.Trainer(
            model, arguments, train_dataset=EXAMPLES, eval_dataset=EXAMPLES, optimizers=optimizers
        )
        trainer.train(checkpoint)
        return model

    straight = fit(OURS, "ours")
    assert_all_trained_alike(fit(TORCHS, "torch"), straight, fit(OURS, "again", str(tmp_path / "ours/checkpoint-4")))
