# @package _global_
# The ablation's best two rows again, at full width, where the gains differ.
defaults: [ablation, _self_]
backbone:
  width: 64
grids:
  - seed: 0
    cba.enabled: [false, true]
