# @package _global_
defaults:
  - override /method/of: prompts # This chooses ViT-B and Adam, unless a protocol chooses others.
method:
  _target_: lora.LoRA
backbone:
  frozen: true
