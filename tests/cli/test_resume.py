import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from matplotlib import get_cachedir

from metaopt.cli import commands

RUN = Path("run")


def send(number):
    return partial(signal.raise_signal, number)


def hint(said):
    return shlex.split(said.err.partition("Go on with: metaopt ")[2])


@pytest.fixture
def interrupted(quadratics, metaopt, on_row):
    on_row(1, send(signal.SIGTERM))  # It is seen after the next update.
    return metaopt(f"train {quadratics} run_dir=run", status=130)


def test_a_run_killed_at_20_random_moments_ends_as_an_unbroken_one(quadratics, episodes, numbers):
    lines = {"lstm": quadratics, "few_shot": f"{episodes} optimizer=meta_lstm start=learned"}
    forkable = {"OMP_NUM_THREADS": "1", "NUMBA_THREADING_LAYER": "workqueue", "MPLCONFIGDIR": get_cachedir()}
    killer = [sys.executable, Path(__file__).with_name("killer.py"), json.dumps(lines)]
    done = subprocess.run(killer, env=os.environ | forkable, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for name in lines:
        unbroken, broken = numbers(Path(name, "unbroken")), list(Path(name).glob("killed*"))
        assert unbroken["status"] == "finished"
        rows_at_kills = json.loads(Path(name, "rows_at_kills.json").read_text())
        assert len(rows_at_kills) == 20
        assert len(set(rows_at_kills)) >= 4
        for folder in broken:
            assert numbers(folder) == unbroken
            assert [path.name for path in folder.glob(".*") if path.name != ".lock"] == []


def test_sigterm_saves_and_the_hint_resumes(interrupted, trained, metaopt, result, numbers):
    before = result(RUN)
    assert (before["status"], before["updates"]) == ("interrupted", 2)
    metaopt("", *hint(interrupted))
    assert numbers(RUN) == numbers(trained)
    assert result(RUN)["provenance"]["command"] == before["provenance"]["command"]


@pytest.mark.parametrize("moment", ["last update", "scoring"])
def test_a_late_ctrl_c_stops_the_run_and_keeps_its_training(moment, quadratics, trained, metaopt, on_row, numbers):
    with pytest.MonkeyPatch.context() as patch:
        if moment == "scoring":
            patch.setattr(commands, "compare", lambda *_, **__: signal.default_int_handler(signal.SIGINT, None))
        else:
            on_row(6, send(signal.SIGINT))
        metaopt(f"train {quadratics} run_dir=run", status=130)
    assert numbers(RUN) == numbers(trained) | {"status": "interrupted", "scores": {}}
    metaopt("train resume=run")
    assert numbers(RUN) == numbers(trained)


def test_a_launchers_exit_status_gets_through(quadratics, metaopt, on_row, result):
    on_row(2, partial(sys.exit, 144))
    with pytest.raises(SystemExit, match="144"):
        metaopt(f"train {quadratics} run_dir=run")
    assert result(RUN)["status"] == "interrupted"


def test_a_pretrained_start_resumes_in_either_phase(episodes, metaopt, on_row, numbers, result):
    line = f"train {episodes} optimizer=maml start=pretrained pretraining.updates_each=1"
    line += " pretraining.learner.train_ways=3 pretraining.learner.train_shots=2"
    metaopt(f"{line} run_dir=unbroken")
    on_row(2, send(signal.SIGINT))
    metaopt(f"{line} run_dir=run", status=130)
    assert (result(RUN)["pretraining"]["updates"], result(RUN)["updates"]) == (3, 0)
    on_row(4, send(signal.SIGINT))
    metaopt("train resume=run", status=130)
    assert (result(RUN)["pretraining"]["updates"], result(RUN)["updates"]) == (6, 2)
    metaopt("train resume=run")
    assert numbers(RUN) == numbers(Path("unbroken"))
    metaopt("evaluate checkpoint=run/pretraining logger=none run_dir=start")
    assert "nearest_neighbor" in result(Path("start"))["scores"]


def test_a_full_disk_damages_nothing(interrupted, trained, metaopt, on_row, numbers):
    saved, limits = (RUN / "last.safetensors").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    on_row(1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1])))
    try:
        said = metaopt("train resume=run trainer.save_seconds=0", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write run/last.safetensors" in said.err
    assert (RUN / "last.safetensors").read_bytes() == saved
    metaopt("train resume=run")
    assert numbers(RUN) == numbers(trained)


def test_a_clashing_resume_changes_nothing(interrupted, quadratics, metaopt, contents):
    before = contents(RUN)
    assert "ran with trainer.unroll=2, and now it is 3" in metaopt("train resume=run trainer.unroll=3", status=2).err
    assert "made by `metaopt train`" in metaopt("evaluate resume=run", status=2).err
    assert "resume=run" in metaopt(f"train {quadratics} run_dir=run", status=2).err
    with FileLock(RUN / ".lock"):
        assert "Another process" in metaopt("train resume=run", status=2).err
    assert contents(RUN) == before


def test_moved_data_resumes_and_changed_data_does_not(episodes, images, metaopt, on_row):
    on_row(1, send(signal.SIGINT))
    metaopt(f"train {episodes} optimizer=maml run_dir=run", status=130)
    shutil.copytree(images, "moved")
    shutil.copytree(images, "changed")
    Path("changed/train/train_a/0.png").unlink()
    assert "other data" in metaopt("train resume=run task.root=changed", status=2).err
    metaopt("train resume=run task.root=moved")


def test_a_cut_off_or_foreign_save_is_refused_and_kept(interrupted, trained, metaopt, numbers):
    last = RUN / "last.safetensors"
    for content in last.read_bytes()[:-9], (trained / last.name).read_bytes():
        last.write_bytes(content)
        assert "delete it to train from the beginning" in metaopt("train resume=run", status=2).err
        assert last.read_bytes() == content
    last.unlink()
    metaopt("train resume=run")
    assert numbers(RUN) == numbers(trained)
