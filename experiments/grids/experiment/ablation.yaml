# @package _global_
# experiment=best, and the same with one part put back as the paper has it.
defaults: [best, _self_]
backbone:
  width: 16
data:
  validation: 0.1
eval:
  every: 0
  readouts: [average, average+discriminant, average+blocks+discriminant]
  # These runs compare ways to train. The readout's last refinements are measured apart.
  predict: average+blocks+mirror+discriminant
  shrinkage: 0.1
  shrink_per_feature: false
grids:
  - seed: range(3)
    cba.enabled: [false, true]
  - method: er
    seed: range(3)
    cba.enabled: [false, true]
  - optimizer: sgd
    seed: range(3)
    cba.enabled: [false, true]
  - augment.padding: 4
    seed: range(3)
    cba.enabled: [false, true]
