# @package _global_
# Table 9: accuracy on each task of Tiny-ImageNet.
grids:
  - data: tinyimagenet
    buffer: 5000
    method: [ssil, er_ace, er, er_cba, der, der_cba, rar, rar_cba, clser, clser_cba]
    seed: range(10)
