# LUCIR: a cosine head with a margin
name: lucir
_target_: cba_lightning.methods.lucir.LUCIR
