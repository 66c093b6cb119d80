# @package _global_
data:
  name: cifar10
buffer: 500
stream:
  tasks: 5
cba:
  lr: 0.001
