defaults: [/schema/Timm@_here_, _self_]
name: vit_small_patch14_dinov2.lvd142m
pretrained: true
frozen: true
