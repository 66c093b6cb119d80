name: domains
_target_: cba_lightning.stream.kinds.Domains
tasks: null
domain_order: label
