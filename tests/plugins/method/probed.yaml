_target_: probes.Probed
crash: false
