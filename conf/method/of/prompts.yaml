# @package _global_
# The prompt methods use these unless a protocol, an experiment or the command line chooses others.
defaults:
  - override /backbone: vit_b16_in21k
  - override /optimizer: of/prompts
