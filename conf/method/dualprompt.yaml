# @package _global_
# DualPrompt: a general prompt, and an expert for each image
defaults:
  - override /method/of: prompts
method:
  name: dualprompt
  _target_: cba_lightning.methods.dualprompt.DualPrompt
backbone:
  frozen: true
