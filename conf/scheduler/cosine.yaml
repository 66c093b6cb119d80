defaults: [/schema/Cosine@_here_, _self_]
