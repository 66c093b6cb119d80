# @package _global_
# SinglePrompt's and MISA's: Si-Blurry on a frozen ViT-B, in batches of 32.
defaults:
  - of/pretrained_vit
  - _self_
  - override /augment: of/singleprompt
protocol: singleprompt
mask: batch
precision: fp32
stream:
  batch_size: 32
replay:
  batch_size: 32
cba:
  batch_size: 32
