# @package _global_
# Table 6's grid at K = 10.
grids:
  - data: cifar10
    stream.blur: 10
    buffer: [200, 500]
    method: [er, er_cba, der, der_cba, rar, rar_cba, clser, clser_cba]
    seed: range(10)
