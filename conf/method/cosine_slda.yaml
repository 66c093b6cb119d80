# @package _global_
# Streaming LDA by cosines, for streams in which some classes begin with few images
defaults: [slda, _self_]
method:
  name: cosine_slda
  _target_: cba_lightning.methods.cosine_slda.CosineSLDA
