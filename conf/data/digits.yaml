# @package _global_
defaults:
  - override /backbone: convnet
data:
  name: digits
buffer: 50
stream:
  tasks: 5
  batch_size: 10
replay:
  batch_size: 10
augment:
  padding: 1
  flip: false
cba:
  batch_size: 10
eval:
  every: 20
