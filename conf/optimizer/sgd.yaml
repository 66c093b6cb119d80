defaults: [/schema/SGD@_here_, _self_]
