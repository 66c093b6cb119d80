name: mir
_target_: mir.MIR
candidates: 128
virtual_lr: 0.03
