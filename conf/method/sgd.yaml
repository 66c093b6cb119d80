# Lower bound: no buffer
name: sgd
_target_: cba_lightning.methods.bounds.SGD
