# @package _global_
# 10 + 64, in Wei et al.'s form.
defaults:
  - of/10_64
  - _self_
  - override /backbone: resnet18
  - override /optimizer: of/onpro
  - override /augment: crop_grey
protocol: onpro
