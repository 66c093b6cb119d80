# @package _global_
data:
  name: cifar100
buffer: 5000
stream:
  tasks: 10
cba:
  lr: 0.01
