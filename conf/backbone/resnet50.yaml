defaults: [/schema/ResNet@_here_, _self_]
name: resnet50
depth: 50
