# DER++ with RandAugment
name: rar
_target_: cba_lightning.methods.rar.RAR
