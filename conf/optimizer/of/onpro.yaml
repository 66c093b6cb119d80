defaults: [/schema/Adam@_here_, _self_]
lr: 0.0005
weight_decay: 0.0001
betas: [0.9, 0.99]
