# @package _global_
# What the protocols on a pretrained ViT share.
defaults:
  - _self_
  - override /backbone: vit_b16_in21k
  - override /optimizer: of/prompts
  - override /default_stream: si_blurry
data:
  size: 224
buffer: 0
normalize: si_blurry
normalize_by_weights: false
stream:
  updates: 3
replay:
  joined: true
