# @package _global_
defaults: [er@method, _self_]
cba:
  enabled: true
