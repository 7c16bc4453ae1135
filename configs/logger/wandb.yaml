name: wandb
project: metaopt
entity: null
group: null  # A sweep's jobs are grouped under its folder's name.
run_name: null
tags: []
mode: auto
