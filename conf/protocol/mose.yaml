# @package _global_
# 10 + 64, in Yan et al.'s form.
defaults:
  - of/10_64
  - _self_
  - override /backbone: resnet18
  - override /optimizer: of/mose
  - override /augment: of/mose
protocol: mose
