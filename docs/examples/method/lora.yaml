# @package _global_
defaults:
  - override of: prompts # This chooses ViT-B and Adam, unless a protocol chooses others.
method:
  _target_: lora.LoRA
backbone:
  frozen: true
