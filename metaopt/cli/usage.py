"""The text of `metaopt --help`."""

import textwrap
from importlib.resources import files

GROUPS = "task", "optimizee", "optimizer", "learner", "start", "estimator", "logger", "experiment"

_TEXT = """\
metaopt: learned optimizers and few-shot learning

Usage: metaopt COMMAND [key=value ...]

  train      meta-train, then compare the best checkpoint with tuned baselines
  evaluate   score one optimizer or checkpoint, with no tuning
  compare    score several on the same problems, tuning the hand-designed ones
  probe      compare, and plot each rule's update against the gradient
  reproduce  run a paper's experiments: paper=NAME budget=quick|cpu|paper [rows=[...]]
  report     metaopt report RUN... [out=FOLDER]: HTML, Markdown, LaTeX and CSV

Examples:
  metaopt train
  metaopt train task=mnist trainer.minutes=5
  metaopt train task=miniimagenet task.shots=5 optimizer=meta_lstm
  metaopt train -m seed=0,1,2 trainer.unroll=10,20
  metaopt train resume=RUN
  metaopt evaluate checkpoint=RUN/best.safetensors optimizee.activation=relu
  metaopt compare task=mnist 'optimizers=[sgd,adam]' checkpoint=RUN/best.safetensors
  metaopt compare suite=held_out checkpoint=universal 'optimizers=[adam,muon]'
  metaopt reproduce paper=ravi2017 budget=quick

Choices:
{choices}

Common keys:
  trainer.updates, trainer.minutes       the budget; the first reached ends training
  trainer.horizon, .unroll, .meta_batch  steps a problem, steps and problems an update
  meta_optimizer, meta_optimizer.lr      any hand-designed optimizer
  evaluation.steps, evaluation.tasks     steps a problem, and problems to score
  seed, device, data_dir, run_dir

`metaopt train task=mnist --cfg job` lists every key with its value.
-m sweeps, and --config-dir adds your own configs. Both are Hydra's."""


def options(group: str) -> list[str]:
    names = (path.name for path in (files("metaopt_configs") / group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml") and name[0] != "_")


def usage() -> str:
    lines = (
        textwrap.fill(", ".join(options(group)), 80, initial_indent=f"  {group:12}", subsequent_indent=" " * 14)
        for group in (*GROUPS, "paper")
    )
    return _TEXT.format(choices="\n".join(lines))
