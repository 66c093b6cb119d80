# @package _global_
# On the test set: the head that floor_search chose, plain SLDA, and a linear head that ER trains.
defaults:
  - override /data: cifar100
  - override /protocol: singleprompt
  - override /method: slda
normalize_by_weights: true
precision: bf16
grids:
  - method: cosine_slda
    +backbone.last_blocks: 12
    seed: range(1,6)
  - method: slda
    seed: range(1,6)
  - method: er
    augment: none
    buffer: [0, 500]
    seed: range(1,6)
  - method: er_cba
    augment: none
    buffer: 500
    seed: range(1,6)
