# @package _global_
# The prompt methods and two heads on ViT-Tiny. Point data.root to a tenth of CIFAR-100.
defaults:
  - override /data: cifar100
  - override /protocol: singleprompt
  - override /backbone: vit_tiny
data:
  size: 224
precision: auto
seed: 1
grids:
  - method: [slda, er, singleprompt, flyprompt, mvp, dualprompt, l2p]
