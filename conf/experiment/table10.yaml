# @package _global_
# Table 10: small buffers.
grids:
  - data: cifar10
    buffer: [50, 100, 200]
    method: [er, er_cba]
    seed: range(10)
  - data: [cifar100, tinyimagenet]
    buffer: 200
    method: [er, er_cba]
    seed: range(10)
