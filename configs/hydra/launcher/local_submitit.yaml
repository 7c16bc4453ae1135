# @package _global_
# A process with one thread for each job. metaopt hands a grid to it one batch of cores at a time.
defaults:
  - submitit_local@hydra.launcher
  - _self_

hydra:
  launcher:
    timeout_min: 10080
  job:
    env_set: {OMP_NUM_THREADS: '1', MKL_NUM_THREADS: '1'}
