# @package _global_
# FlyPrompt: experts that take turns, and a router
defaults:
  - override /method/of: prompts
method:
  name: flyprompt
  _target_: cba_lightning.methods.flyprompt.FlyPrompt
backbone:
  frozen: true
