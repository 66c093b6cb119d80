# BiC: a fitted bias correction
name: bic
_target_: cba_lightning.methods.bic.BiC
