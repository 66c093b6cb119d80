defaults: [/schema/SGD@_here_, _self_]
lr: 0.1
