# @package _global_
# Upper bound: one shuffled pass over all tasks
method:
  name: joint
  _target_: cba_lightning.methods.bounds.Joint
eval:
  samples: 400 # Every class is scored from the first point on, and its steps are the cheapest.
