# @package _global_
defaults: [rar@method, _self_]
cba:
  enabled: true
