# @package _global_
# Upper bound: one shuffled pass over all tasks
defaults: [/schema/Joint@method, _self_]
method:
  name: joint
eval:
  samples: 400 # Every class is scored from the first point on, and its steps are the cheapest.
