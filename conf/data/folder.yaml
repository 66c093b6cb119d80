# @package _global_
data:
  name: folder
  size: 64
