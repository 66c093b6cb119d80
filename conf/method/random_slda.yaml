# @package _global_
# Streaming LDA on random features of a frozen backbone's output
defaults:
  - override /augment: none
method:
  name: random_slda
  _target_: cba_lightning.methods.random_slda.RandomSLDA
backbone:
  frozen: true
# It has no loss, so a protocol's mask and further updates do not apply.
mask: none
stream:
  updates: 1
