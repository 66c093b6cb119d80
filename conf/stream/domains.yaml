name: domains
_target_: cba_lightning.stream.kinds.Domains
tasks: null
class_order: label
domain_order: label
