# Resized crop, flip, colour jitter and greying
_target_: cba_lightning.stream.strong.Strong
