# @package _global_
# A job that is pre-empted or runs out of time is queued again, and goes on from its last save.
defaults:
  - submitit_slurm@hydra.launcher
  - _self_

hydra:
  launcher:
    partition: null
    timeout_min: 240
    max_num_timeout: 20
    cpus_per_task: 4
    mem_gb: 16
    gpus_per_node: null
    array_parallelism: 64
  job:
    env_set:
      OMP_NUM_THREADS: ${hydra.launcher.cpus_per_task}
