# DER++ with RandAugment
defaults: [/schema/RAR@_here_, _self_]
name: rar
