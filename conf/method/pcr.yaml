# @package _global_
# PCR: a contrast with the proxies of the classes in the batch
defaults:
  - override /augment: strong
method:
  name: pcr
  _target_: cba_lightning.methods.pcr.PCR
