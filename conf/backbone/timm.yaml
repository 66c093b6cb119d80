# Needs backbone.name, such as resnet18.a1_in1k.
defaults: [/schema/Timm@_here_, _self_]
