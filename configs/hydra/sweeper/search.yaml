# Optuna's TPE, minimising `validation`. Its seed makes a resumed search propose the same trials.
defaults:
  - optuna

sampler:
  seed: 0
direction: minimize
n_trials: 32
n_jobs: 4  # Trials proposed together, which a launcher may run side by side.
