import json
import shlex
import shutil
import signal
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import pytest
import yaml
from safetensors.torch import load_file

SWEEP = Path("sweep")


def test_a_sweep_resumes_and_skips_finished_jobs(quadratics, trained, metaopt, on_row, result, numbers, contents):
    on_row(8, lambda: signal.raise_signal(signal.SIGINT))
    said = metaopt(f"train -m seed=1,0 {quadratics} run_dir=sweep", status=130)
    assert [result(SWEEP / job)["status"] for job in "01"] == ["finished", "interrupted"]
    before, finished = contents(SWEEP), contents(SWEEP / "0")
    assert "ran without trainer.unroll=3" in metaopt("train resume=sweep trainer.unroll=3", status=2).err
    assert contents(SWEEP) == before
    said = metaopt("", *shlex.split(said.err.partition("Go on with: metaopt ")[2]))
    assert contents(SWEEP / "0") == finished
    assert numbers(SWEEP / "1") == numbers(trained)
    assert f"{fmean(result(SWEEP / job)['validation'] for job in '01'):#.4g} ±" in said.out
    assert "2 finished" in said.out
    assert " seed=0 " in result(SWEEP / "1")["provenance"]["command"]


def test_a_diverging_job_is_named_and_the_others_finish(quadratics, metaopt, result):
    line = "trainer.updates=24 trainer.validate_every=24 meta_optimizer.warmup=0 meta_optimizer.lr=1e30,0.01"
    said = metaopt(f"train -m {quadratics} {line} run_dir=sweep")
    assert [result(SWEEP / job)["status"] for job in "01"] == ["diverged", "finished"]
    assert "Best by validation: config 2, meta_optimizer.lr=0.01" in said.out
    assert all(x.isfinite().all() for path in SWEEP.rglob("*.safetensors") for x in load_file(path).values())
    assert "diverged" in metaopt("train resume=sweep/0", status=1).err
    metaopt("report sweep")
    assert "1 diverged" in (SWEEP / "report.md").read_text()


def test_a_diverging_rate_is_named_in_an_evaluation_too(quadratics, metaopt, result):
    metaopt(f"evaluate -m {quadratics} optimizer=sgd optimizer.lr=1e30 run_dir=sweep")
    assert result(SWEEP / "0")["status"] == "diverged"
    assert result(SWEEP / "0")["scores"]["sgd"]["diverged"] == 3


def test_a_failed_job_spares_the_others_and_is_tried_again(episodes, images, metaopt, result):
    line = f"evaluate -m {episodes} optimizer=sgd task.root=late,{images}"
    assert "Job 0 failed" in metaopt(f"{line} run_dir=sweep", status=1).err
    assert [result(SWEEP / job)["status"] for job in "01"] == ["failed", "finished"]
    shutil.copytree(images, "late")
    metaopt(f"{line} resume=sweep")
    assert result(SWEEP / "0")["scores"] == result(SWEEP / "1")["scores"]
    assert json.loads((SWEEP / "0/run.json").read_text())["data"]


@pytest.mark.parametrize(
    ("choice", "extra"),
    [
        ("launcher=local_joblib", "joblib"),
        ("launcher=local_submitit", "submitit"),
        ("launcher=slurm", "submitit"),
        ("launcher=ray_cluster", "ray"),
        ("sweeper=search", "optuna"),
    ],
)
def test_an_engines_config_composes_or_names_its_extra(choice, extra, metaopt):
    kind = choice.partition("=")[0]
    if find_spec("hydra_plugins") and find_spec(f"hydra_plugins.hydra_{extra}_{kind}"):
        config = yaml.safe_load(metaopt(f"train hydra/{choice} --cfg hydra").out)
        assert extra in config["hydra"][kind]["_target_"]
    else:
        assert f"pip install -e '.[{extra}]'" in metaopt(f"train -m seed=0,1 hydra/{choice}", status=2).err
