# @package _global_
# L2P: each image chooses some prompts from a pool
defaults:
  - override /method/of: prompts
method:
  name: l2p
  _target_: cba_lightning.methods.l2p.L2P
  prompts: ${cba.if_in:${protocol},[flygcl],30,10}
  key_weight: ${cba.if_in:${protocol},[flygcl],0.5,0.0}
backbone:
  frozen: true
