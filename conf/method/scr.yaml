# @package _global_
# SCR: a contrastive loss, and nearest-mean prediction
defaults:
  - override /augment: strong
method:
  name: scr
  _target_: cba_lightning.methods.scr.SCR
replay:
  batch_size: 100
