defaults: [/schema/PooledResNet@_here_, _self_]
name: reduced_resnet18
width: 20
