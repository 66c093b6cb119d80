name: scr
_target_: scr.SCR
temperature: 0.1
projection_size: 128
