# ER with an asymmetric cross-entropy
name: er_ace
_target_: cba_lightning.methods.er_ace.ERACE
