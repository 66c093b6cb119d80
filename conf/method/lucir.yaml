# LUCIR: a cosine head with a margin
defaults: [/schema/LUCIR@_here_, _self_]
name: lucir
