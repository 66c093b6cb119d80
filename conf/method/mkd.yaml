# @package _global_
# ER, distilled from a running average of its weights
defaults:
  - override /augment: strong
method:
  name: mkd
  _target_: cba_lightning.methods.mkd.MKD
