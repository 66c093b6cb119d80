# SS-IL: separated softmax
defaults: [/schema/SSIL@_here_, _self_]
name: ssil
