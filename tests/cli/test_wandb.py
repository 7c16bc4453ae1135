import os
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import wandb
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from metaopt.cli.composing import flattened
from metaopt.reporting.loggers import WandbLogger

SWEEP_FILE = Path(__file__).parents[2] / "scripts/cluster/wandb_sweep.yaml"


@pytest.fixture
def runs():
    """What each real, offline W&B run holds as it finishes."""
    found, finish = [], wandb.Run.finish

    def watched(run, exit_code):
        facts = {"id": run.id, "group": run.group, "config": run.config.as_dict(), "offline": run.offline}
        found.append(SimpleNamespace(**facts, status=run.summary["status"], exit_code=exit_code))
        finish(run, exit_code)

    os.environ["WANDB_MODE"] = "offline"
    with patch.object(wandb.Run, "finish", watched):
        yield found
    wandb.teardown()


def test_each_job_is_one_run_of_a_group_and_resumes_as_that_run(runs, quadratics, metaopt, on_row):
    on_row(8, lambda: signal.raise_signal(signal.SIGTERM), WandbLogger)
    metaopt(f"train -m seed=0,1 {quadratics.replace('logger=none', '')} run_dir=sweep", status=130)
    metaopt("train resume=sweep")
    outcomes = [(run.config["seed"], run.status, run.exit_code) for run in runs]
    assert outcomes == [(0, "finished", 0), (1, "interrupted", 1), (1, "finished", 0)]
    assert runs[0].id != runs[1].id == runs[2].id
    assert {(run.group, run.offline) for run in runs} == {("sweep", True)}


def test_an_agents_values_take_effect_and_equal_the_logged_config(runs, quadratics, metaopt):
    sweep = yaml.safe_load(SWEEP_FILE.read_text())
    values = {key: x["values"][-1] if "values" in x else x["min"] / 3 for key, x in sweep["parameters"].items()}
    command = {"args": {key: {"value": value} for key, value in values.items()}}
    # As wandb_agent.Agent._command_run does.
    macros = create_sweep_command_args(command) | {"env": ["/usr/bin/env"], "program": [sweep["program"]]}
    words = [x for word in create_sweep_command(sweep["command"]) for x in macros.get(word[2:-1], [word])]
    save_config_file_from_dict("wandb/values.yaml", command["args"])
    os.environ |= {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "given", "WANDB_SWEEP_PARAM_PATH": "wandb/values.yaml"}
    assert words[:3] == ["/usr/bin/env", "metaopt", "train"]
    metaopt(f"train {quadratics} logger=wandb run_dir=run", *words[3:])
    (run,), used = runs, flattened(yaml.safe_load(Path("run/config.yaml").read_text()))
    nested = flattened({key: x for key, x in run.config.items() if key not in values})
    for key, value in values.items():
        assert used[key] == run.config[key] == nested[key] == value
    assert run.id == "given"
    assert sweep["metric"]["name"] in Path("run/metrics.jsonl").read_text()
