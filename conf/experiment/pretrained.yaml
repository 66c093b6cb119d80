# @package _global_
# The best choice that we have for a few hundred photos on a laptop.
defaults:
  - override /data: folder
  - override /backbone: of/pretrained
  - override /augment: none
  - override /method: slda
data:
  size: 224
