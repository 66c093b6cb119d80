_target_: hardest.Hardest
