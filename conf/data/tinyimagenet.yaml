# @package _global_
data:
  name: tinyimagenet
buffer: 5000
stream:
  tasks: 10
cba:
  lr: 0.01
