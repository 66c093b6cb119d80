defaults: [/augment/autoaugment@_here_, _self_]
# The authors scale ImageNet-R to a shorter side of 256, and crop 224 pixels of it at random.
crop_share: ${cba.if_in:${data.name},[imagenet_r],0.875,1.0}
