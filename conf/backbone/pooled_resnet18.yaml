defaults: [/schema/PooledResNet@_here_, _self_]
name: pooled_resnet18
