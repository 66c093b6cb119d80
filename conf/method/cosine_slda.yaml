# @package _global_
# Streaming LDA by cosines, for streams in which some classes begin with few images
defaults:
  - override /augment: none
method:
  name: cosine_slda
  _target_: cba_lightning.methods.cosine_slda.CosineSLDA
backbone:
  frozen: true
# It has no loss, so a protocol's mask and further updates do not apply.
mask: none
stream:
  updates: 1
