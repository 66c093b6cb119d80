_target_: anchors.Anchors
