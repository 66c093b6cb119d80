# Class-balancing reservoir sampling
_target_: cba_lightning.memory.policies.Balanced
