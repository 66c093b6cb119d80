# @package _global_
# Table 8: accuracy on each task of CIFAR-100.
grids:
  - data: cifar100
    buffer: 5000
    method: [ssil, er_ace, er, er_cba, der, der_cba, rar, rar_cba, clser, clser_cba]
    seed: range(10)
