# One job on each core. With fewer n_jobs, joblib divides the cores' threads among them.
defaults:
  - joblib

n_jobs: -1
batch_size: 1
