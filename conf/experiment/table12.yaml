# @package _global_
# Table 12: one draw of 32, split between the inner and the outer step.
grids:
  - data: cifar10
    buffer: 200
    method: [er, er_cba]
    replay.batch_size: 32
    cba.batch_size: 32
    seed: range(10)
  - data: cifar10
    buffer: 200
    method: er_cba
    replay.batch_size: 16
    cba.batch_size: 16
    seed: range(10)
  - data: cifar10
    buffer: 200
    method: er_cba
    replay.batch_size: 24
    cba.batch_size: 8
    seed: range(10)
