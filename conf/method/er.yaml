# Experience Replay
name: er
_target_: cba_lightning.methods.er.ER
