# Start it with `wandb sweep scripts/cluster/wandb_sweep.yaml`, then run `wandb agent ID` on each machine.
program: metaopt
project: metaopt
method: bayes
run_cap: 32
metric:
  name: validation
  goal: minimize
parameters:
  meta_optimizer.lr:
    distribution: log_uniform_values
    min: 0.0001
    max: 0.1
  trainer.unroll:
    values: [10, 20]
  estimator.normalize:
    values: [true, false]
command:
  - ${env}
  - ${program}
  - train
  - task=quadratics
  - ${args_no_hyphens}
