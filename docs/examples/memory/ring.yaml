_target_: ring.Ring
