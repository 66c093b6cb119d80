defaults: [/schema/Adam@_here_, _self_]
lr: 0.001
weight_decay: 0.0001
