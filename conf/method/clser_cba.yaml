# @package _global_
defaults: [clser@method, _self_]
cba:
  enabled: true
