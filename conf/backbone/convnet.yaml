defaults: [/schema/ConvNet@_here_, _self_]
name: convnet
