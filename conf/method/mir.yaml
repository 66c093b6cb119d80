# MIR: replays what the next step would harm most
name: mir
_target_: cba_lightning.methods.mir.MIR
virtual_lr: ${oc.select:optimizer.lr,0.03}
