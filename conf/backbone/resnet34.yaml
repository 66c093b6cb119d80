defaults: [/schema/ResNet@_here_, _self_]
name: resnet34
depth: 34
