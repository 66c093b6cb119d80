# CLS-ER: replay guided by two weight averages
name: clser
_target_: cba_lightning.methods.clser.CLSER
