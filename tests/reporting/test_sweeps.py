from statistics import stdev

import pytest

from metaopt.reporting.cells import Estimate
from metaopt.reporting.runs import read_sweep
from metaopt.reporting.sweeps import over_seeds, print_sweep, sweep_table


def job(lr, seed, validation, **more):
    config = {"meta_optimizer": {"lr": lr, "clip": 1}, "seed": seed, "logger": {"name": f"{lr}-{seed}"}}
    return {"config": config, "validation": validation} | more


@pytest.mark.parametrize(("seeds", "tabulated"), [(2, 12.706), (3, 4.303), (5, 2.776), (11, 2.228), (121, 1.980)])
def test_intervals_follow_students_table(seeds, tabulated):
    values = list(range(seeds))
    assert over_seeds(values).ci95 == pytest.approx(tabulated * stdev(values) / seeds**0.5, rel=3e-4)


def test_seeds_are_pooled_and_validation_alone_picks_the_best(make_sweep, loss_score, capsys):
    cases = [(0.1, 0, 0.4, 9.0), (0.1, 1, 0.6, 7.0), (0.2, 0, 0.7, 1.0), (0.2, 1, 0.7, 1.0)]
    folder = make_sweep([job(*case, scores={"a": loss_score(loss), "b": loss_score()}) for *case, loss in cases])
    assert sweep_table(*read_sweep(folder)).grid()[:2] == [
        ["config", "meta_optimizer.lr", "validation", "final loss", "runs"],
        ["1", "0.1", "0.5000 ± 1.3", "8.000 ± 13", "2 finished"],
    ]
    print_sweep(folder)
    assert "Best by validation: config 1, meta_optimizer.lr=0.1" in capsys.readouterr().out


@pytest.mark.parametrize("status", ["diverged", "failed", "interrupted", None])
def test_a_config_cannot_win_by_losing_a_seed(status, make_sweep):
    jobs = [job(1, 0, 0.1), job(1, 1, 0.1, status=status), job(2, 0, 0.5), job(2, 1, 0.5)]
    table = sweep_table(*read_sweep(make_sweep(jobs)))
    assert table.rows[0]["runs"] == f"1 finished, 1 {status or 'unfinished'}"
    assert table.rows[0]["validation"] == Estimate(None if status == "diverged" else 0.1)
    assert "config 2" in table.notes[-1]


def test_without_validation_no_config_is_best(make_sweep):
    table = sweep_table(*read_sweep(make_sweep([job(1, 0, None, scores={"a": {"accuracy": 0.5}})])))
    assert table.grid() == [["config", "accuracy", "runs"], ["1", "50.00%", "1 finished"]]
    assert table.notes[-1].startswith("No config")


def test_a_swept_preset_is_one_column(make_sweep):
    presets = [{"name": "adam", "beta": 0.9}, {"name": "sgd", "momentum": 0}]
    jobs = [{"config": {"optimizer": preset | {"lr": lr}}} for preset in presets for lr in (1, 2)]
    table = sweep_table(*read_sweep(make_sweep(jobs, ["optimizer=adam,sgd", "optimizer.lr=1,2"])))
    assert set(table.columns) == {"config", "optimizer", "optimizer.lr", "runs"}


def test_a_key_that_copies_a_swept_one_is_no_column(make_sweep):
    jobs = [{"config": {"trainer": {"horizon": n}, "evaluation": {"steps": n}}} for n in (10, 20)]
    table = sweep_table(*read_sweep(make_sweep(jobs, ["trainer.horizon=10,20"])))
    assert set(table.columns) == {"config", "trainer.horizon", "runs"}


def test_jobs_lie_at_any_depth_in_order_and_pretraining_is_none(make_sweep, make_run, capsys):
    folder = make_sweep([])
    print_sweep(folder)
    assert "No job" in capsys.readouterr().out
    for name in ("10", "2", "2/pretraining", "a/b"):
        make_run(f"sweep/{name}")
    assert [str(run.folder.relative_to(folder)) for run in read_sweep(folder)[1]] == ["2", "10", "a/b"]
