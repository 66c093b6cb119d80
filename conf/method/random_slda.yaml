# @package _global_
# Streaming LDA on random features of a frozen backbone's output
defaults: [slda, _self_]
method:
  name: random_slda
  _target_: cba_lightning.methods.random_slda.RandomSLDA
