# @package _global_
stream:
  name: si_blurry
  _target_: cba_lightning.stream.si_blurry.SiBlurry
  tasks: 5
  class_order: label
  disjoint: 50
  blur: 10
  fixed_sizes: false
  drop_last: false
eval:
  every: 0
  every_images: 1000
