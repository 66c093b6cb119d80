# @package _global_
# What CBA keeps of its gain when its outer step ignores the tasks.
backbone:
  width: 16
data:
  validation: 0.1
eval:
  every: 0
grids:
  - data: cifar100
    method: [er, er_cba]
    seed: range(2)
  - data: cifar100
    method: er_cba
    cba.boundaries: false
    seed: range(2)
