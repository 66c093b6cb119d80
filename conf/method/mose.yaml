# @package _global_
# MOSE: every stage is an expert
defaults:
  - override /augment: of/mose
method:
  name: mose
  _target_: cba_lightning.methods.mose.MOSE
