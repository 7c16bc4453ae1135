# @package _global_
# Joins the cluster at $RAY_ADDRESS. scripts/cluster/ray-local starts one on this machine.
defaults:
  - ray@hydra.launcher
  - _self_

hydra:
  launcher:
    ray:
      init:
        address: ${oc.env:RAY_ADDRESS}
        include_dashboard: false
        object_store_memory: null  # The launcher's own default is refused by a running cluster.
      remote:
        num_cpus: 1  # Ray gives a job as many threads.
  job:
    env_set:
      HOME: ${oc.env:METAOPT_HOME,${oc.env:HOME}}  # scripts/cluster/ray-local gives Ray itself another home.
