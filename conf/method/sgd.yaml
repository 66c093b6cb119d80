# Lower bound: no buffer
defaults: [/schema/SGD@_here_, _self_]
name: sgd
