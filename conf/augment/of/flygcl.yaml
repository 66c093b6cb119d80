defaults: [/augment/autoaugment@_here_, _self_]
per_image: false
