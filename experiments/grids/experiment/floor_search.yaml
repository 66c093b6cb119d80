# @package _global_
# Chooses a head without gradients for ViT-B, on validation images. A_AUC has a test every 5,000.
defaults:
  - override /data: cifar100
  - override /protocol: singleprompt
  - override /method: slda
data:
  validation: 0.1
normalize_by_weights: true
precision: bf16
eval:
  every_images: 5000
grids:
  - method: slda
  - method: random_slda
    method.kind: [relu, fourier]
  - method: [slda, random_slda]
    +backbone.last_blocks: 4
  - method: cosine_slda
  - method: cosine_slda
    +backbone.last_blocks: [4, 12]
  - method: cosine_slda
    method.few: 0
    +backbone.last_blocks: 12
