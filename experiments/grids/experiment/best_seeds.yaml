# @package _global_
defaults: [best, _self_]
grids:
  - seed: range(3)
