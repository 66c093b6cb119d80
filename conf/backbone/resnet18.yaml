defaults: [/schema/ResNet@_here_, _self_]
name: resnet18
depth: 18
