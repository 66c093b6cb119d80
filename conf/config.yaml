# Every setting, with its default and its limits, is declared in cba_lightning/config/.
# Later entries win: a dataset adjusts the defaults, a method adjusts those, an experiment all.
defaults:
  - schema/Config@_here_
  - _self_
  - backbone: resnet18
  - optimizer: sgd
  - data: cifar10
  - method: er_cba
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  job:
    name: cba_lightning
    chdir: false
  sweep:
    dir: ${out}/.sweeps/${now:%Y-%m-%d_%H-%M-%S}
    subdir: .
