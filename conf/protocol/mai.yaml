# @package _global_
# 10 + 10, of Mai et al.'s survey, SCR and PCR.
defaults:
  - override /backbone: reduced_resnet18
  - override /optimizer: of/mai
  - override /augment: none
protocol: mai
normalize: none
stream:
  batch_size: 10
replay:
  batch_size: 10
cba:
  batch_size: 10
  virtual_lr: 0.1
eval:
  every: 150
