# BiC: a fitted bias correction
defaults: [/schema/BiC@_here_, _self_]
name: bic
