# DER++: replays logits and labels
name: der
_target_: cba_lightning.methods.der.DER
