defaults: [/schema/AdamW@_here_, _self_]
