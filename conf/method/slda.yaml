# @package _global_
# Streaming LDA on a frozen backbone's features
defaults:
  - override /augment: none
method:
  name: slda
  _target_: cba_lightning.methods.slda.SLDA
backbone:
  frozen: true
# It has no loss, so a protocol's mask and further updates do not apply.
mask: none
stream:
  updates: 1
