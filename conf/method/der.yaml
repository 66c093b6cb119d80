# DER++: replays logits and labels
defaults: [/schema/DER@_here_, _self_]
name: der
