# @package _global_
data:
  name: huggingface
