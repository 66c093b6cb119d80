# Experience Replay
defaults: [/schema/ER@_here_, _self_]
name: er
