# ER with an asymmetric cross-entropy
defaults: [/schema/ERACE@_here_, _self_]
name: er_ace
