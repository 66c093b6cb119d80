# @package _global_
# Table 7: accuracy on each task of CIFAR-10.
grids:
  - data: cifar10
    buffer: 500
    method: [ssil, er_ace, er, er_cba, der, der_cba, rar, rar_cba, clser, clser_cba]
    seed: range(10)
