# A ViT with a fifteenth of ViT-B's weights, to try an idea without a GPU.
defaults: [/schema/Timm@_here_, _self_]
name: vit_tiny_patch16_224.augreg_in21k_ft_in1k
pretrained: true
frozen: true
