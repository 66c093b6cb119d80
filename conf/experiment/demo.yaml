# @package _global_
# Chosen on validation images as a setting in which the recency bias is plain. It is not ER's best.
defaults:
  - override /data: digits
buffer: 100
optimizer:
  lr: 0.01
cba:
  period: 1
grids:
  - method: [er, er_cba]
    seed: range(5)
