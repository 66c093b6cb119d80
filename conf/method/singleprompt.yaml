# @package _global_
# SinglePrompt: attention prefixes and a cosine head
defaults:
  - override /method/of: prompts
method:
  name: singleprompt
  _target_: cba_lightning.methods.singleprompt.SinglePrompt
backbone:
  frozen: true
