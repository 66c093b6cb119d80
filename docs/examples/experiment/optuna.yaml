# @package _global_
# pip install hydra-optuna-sweeper
# python -m cba_lightning -m --config-dir docs/examples experiment=optuna
defaults:
  - override /data: digits
  - override /hydra/sweeper: optuna
data:
  validation: 0.2
out: tuning
hydra:
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0 # A trial that diverges does not end the search.
    sampler:
      seed: 0
    params:
      optimizer.lr: tag(log, interval(0.003, 0.3))
      cba.lr: tag(log, interval(0.001, 0.1))
