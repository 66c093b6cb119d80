# iCaRL: herding and nearest-mean prediction
name: icarl
_target_: cba_lightning.methods.icarl.ICaRL
