# SS-IL: separated softmax
name: ssil
_target_: cba_lightning.methods.ssil.SSIL
