# @package _global_
# Streaming LDA on a frozen backbone's features
defaults:
  - override /augment: none
method:
  name: slda
  _target_: cba_lightning.methods.slda.SLDA
backbone:
  frozen: true
