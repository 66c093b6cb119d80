# @package _global_
data:
  name: custom
