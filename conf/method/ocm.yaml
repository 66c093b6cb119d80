# @package _global_
# OCM: mutual information between 32 views of each image
defaults:
  - override /augment: crop_grey
method:
  name: ocm
  _target_: cba_lightning.methods.ocm.OCM
  later_scale: ${cba.if_in:${data.name},[cifar10],0.5,1.0}
