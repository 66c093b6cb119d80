# @package _global_
data:
  name: arrays
