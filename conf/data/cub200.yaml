# @package _global_
defaults:
  - override /backbone: of/imagenet_resnet18
data:
  name: cub200
  published_split: ${cba.if_in:${protocol},[flygcl],flygcl,official}
  size: 224
buffer: 500
stream:
  tasks: 10
cba:
  lr: 0.01
