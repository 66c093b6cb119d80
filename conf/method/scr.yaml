# @package _global_
# SCR: a contrastive loss, and nearest-mean prediction
defaults:
  - override /augment: strong
method:
  name: scr
  _target_: cba_lightning.methods.scr.SCR
mask: none # It has no cross-entropy, so a protocol's mask does not apply.
replay:
  batch_size: 100
