# @package _global_
# The runs that stand beside the paper's. Readouts leave training as it is.
eval:
  readouts: [average+discriminant]
  readouts_each_task: false
grids:
  - data: cifar100
    buffer: 5000
    method: [er, er_cba, der, der_cba, er_ace, ssil, clser, clser_cba, rar, rar_cba]
    seed: 0
  - data: cifar10
    buffer: 500
    method: [er, er_cba]
    seed: 0
  - data: cifar10
    stream.blur: 30
    buffer: 200
    method: [er, er_cba]
    seed: 0
  - data: cifar100
    buffer: 5000
    method: [er_las, icarl, bic, lucir]
    seed: 0
