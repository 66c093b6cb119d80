defaults: [/augment/crop_grey@_here_, _self_]
flip: false
