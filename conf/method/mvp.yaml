# @package _global_
# MVP: expert prompts that also gate the logits
defaults:
  - override /method/of: prompts
method:
  name: mvp
  _target_: cba_lightning.methods.mvp.MVP
backbone:
  frozen: true
