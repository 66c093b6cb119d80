# @package _global_
# FlyPrompt's: Si-Blurry on a frozen ViT-B, in batches of 64.
# data/cub200.yaml has its split of CUB-200, and method/l2p.yaml has its form of L2P.
defaults:
  - of/pretrained_vit
  - _self_
  - override /augment: of/flygcl
protocol: flygcl
mask: ${cba.if_in:${method.name},[mvp],seen,batch}
stream:
  batch_size: 64
