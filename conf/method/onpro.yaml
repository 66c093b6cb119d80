# @package _global_
# OnPro: OCM's contrast, with prototypes and blends
defaults:
  - override /augment: crop_grey
method:
  name: onpro
  _target_: cba_lightning.methods.onpro.OnPro
  later_scale: ${cba.if_in:${data.name},[cifar10],0.5,1.0}
  random_share: ${cba.if_in:${data.name},[cifar10],0.75,0.9}
  blend_chance: ${cba.if_in:${data.name},[cifar10],0.6,0.2}
