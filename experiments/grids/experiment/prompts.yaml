# @package _global_
# The prompt methods and ER's head, small enough for a CPU. It is stored for a subset of CIFAR-100.
defaults:
  - override /data: cifar100
  - override /protocol: singleprompt
  - override /backbone: vit_tiny
data:
  size: 64
precision: auto
seed: 1
grids:
  - method: [er, l2p, dualprompt, mvp, singleprompt, flyprompt]
    buffer: [0, 500]
  - method: [er, l2p, dualprompt, singleprompt]
    buffer: 500
    cba.enabled: true
  - method: slda
