# @package _global_
# 10 + 64, in Michel et al.'s form.
defaults:
  - of/10_64
  - _self_
  - override /backbone: pooled_resnet18
  - override /optimizer: of/mkd
  - override /augment: strong
protocol: mkd
normalize: none
stream:
  class_order: seed
