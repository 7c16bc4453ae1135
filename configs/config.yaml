# Later entries win over earlier ones, and the command line wins over all.
defaults:
  - _self_
  - meta_optimizer: adam
  - logger: wandb
  - task: quadratics  # Brings its own optimizee and optimizer.
  - learner: null
  - optional recipe/network: ${task}_${optimizee}
  - optional recipe/meta_optimizer: ${meta_optimizer}
  - optional recipe/method: ${task}_${optimizer}
  - start: null
  - estimator: null
  - experiment: null
  - stored: null  # Filled in from a checkpoint, or from the run that is resumed.
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0
device: auto
threads: null
backend: auto
data_dir: null
run_dir: null
resume: null
init_from: null
checkpoint: null
imports: []  # Modules that register rules or learners of your own.
callbacks: {}  # Called after each inner step, such as {norms: {_target_: my.Norms}}.

learner: null
objective: train
start:
  learned: false
  pretrained: false
  head: network
estimator:
  name: truncated
  weights: uniform
  second_order: false
  normalize: true

trainer:
  minutes: null
  updates: ${unless:${.minutes},6000}
  horizon: 100
  unroll: 20
  meta_batch: 1
  stagger: false
  shortest_horizon: null
  curriculum: []
  start_rate: 1.0
  validate_every: 500
  validation_tasks: 8
  validation_steps: ${evaluation.steps}
  log_every: 50
  save_seconds: 30.0

# What meta-training sees besides the task as it is. Validation and scores use the task alone.
mixture: []  # Such as [{task: {name: mnist}, optimizee: {name: mlp, width: [16, 32]}, count: 4}].
tasks_per_update: 1
scaling: 0.0
scaling_of: weight  # Or problem.
vanishing: 0.0
imitation: 0.0
teacher: {name: adam, lr: 0.01}

# For start=pretrained.
pretraining:
  checkpoint: null  # A trained learner to take instead. Another learner can begin with its embedding too.
  share: 0.7  # Of trainer.minutes.
  updates_each: 10  # For each of trainer.updates.
  validate_every: 2000
  learner: {name: nearest_neighbor, train_ways: 16, train_shots: 4, class_means: true, neighbor_loss: 2.0}
  optimizer: {name: adamw, lr: 0.003, weight_decay: 0.05, warmup: 100, decay: linear, decay_share: 0.5}

optimizers: ${evaluation.baselines}  # What `compare` compares.
evaluation:
  split: test
  steps: ${trainer.horizon}
  tasks: 32
  curve_tasks: null  # Draws the curves from about this many of them. On episodes that saves most of the time.
  baselines: [sgd, momentum, nesterov, rmsprop, adam]
  tuning_tasks: 4
  rates: [0.0001, 30.0]  # The span that tuning tries first.
  rates_per_decade: 2
  tune_mean_loss: true  # Or else take it at the rate that is best for the final loss.
  tune: {}  # Values to try beside the rate, such as {momentum: [0.8, 0.9, 0.95]}.
  published: null

hydra:
  output_subdir: null
  run:
    dir: .
  job:
    name: metaopt
    chdir: false
