# @package _global_
# Every row of the paper's tables, with the most telling ones first. Readouts leave training as it is.
eval:
  readouts: [average+discriminant]
  readouts_each_task: false
grids:
  # Table 8, and four rivals under its settings.
  - data: cifar100
    buffer: 5000
    method: [er, er_cba, der, der_cba, er_ace, ssil, clser, clser_cba, rar, rar_cba]
    seed: 0
  - data: cifar100
    buffer: 5000
    method: [er_las, icarl, bic, lucir]
    seed: 0
  # Table 7.
  - data: cifar10
    buffer: 500
    seed: range(5)
    method: [er, er_cba]
  - data: cifar10
    buffer: 500
    method: [der, der_cba, er_ace, ssil, clser, clser_cba, rar, rar_cba]
    seed: 0
  # Table 10 on CIFAR, and Table 12, whose first two rows are also in Table 10.
  - data: cifar10
    buffer: [200, 100, 50]
    method: [er, er_cba]
    seed: 0
  - data: cifar10
    buffer: 100
    seed: [1, 2]
    method: [er, er_cba]
  - data: cifar100
    buffer: 200
    method: [er, er_cba]
    seed: 0
  - data: cifar10
    buffer: 200
    method: er_cba
    replay.batch_size: 16
    cba.batch_size: 16
    seed: 0
  - data: cifar10
    buffer: 200
    method: er_cba
    replay.batch_size: 24
    cba.batch_size: 8
    seed: 0
  # Table 6.
  - data: cifar10
    stream.blur: 30
    buffer: [200, 500]
    method: [er, er_cba, der, der_cba, clser, clser_cba, rar, rar_cba]
    seed: 0
  - data: cifar10
    stream.blur: 30
    buffer: 200
    seed: [1, 2]
    method: [er, er_cba]
  # Table 9, and Table 10 on Tiny-ImageNet.
  - data: tinyimagenet
    buffer: 5000
    method: [er, er_cba, der, der_cba]
    seed: 0
  - data: tinyimagenet
    buffer: 200
    method: [er, er_cba]
    seed: 0
  - data: tinyimagenet
    buffer: 5000
    method: [er_ace, ssil, clser, clser_cba, rar, rar_cba]
    seed: 0
