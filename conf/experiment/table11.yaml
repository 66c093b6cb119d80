# @package _global_
# Table 11: time and memory. Run its jobs one at a time.
grids:
  - data: cifar10
    buffer: 200
    method: [er, er_cba, der, der_cba]
    seed: range(10)
