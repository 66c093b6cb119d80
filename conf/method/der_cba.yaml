# @package _global_
defaults: [der@method, _self_]
cba:
  enabled: true
