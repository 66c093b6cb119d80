defaults: [/schema/Adam@_here_, _self_]
