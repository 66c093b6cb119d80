defaults: [/schema/PlainSGD@_here_, _self_]
