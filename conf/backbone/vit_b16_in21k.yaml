# Google's ViT-B/16, trained on ImageNet-21k and not fine-tuned, which the prompt papers use.
defaults: [/schema/Timm@_here_, _self_]
name: vit_base_patch16_224.orig_in21k
pretrained: true
frozen: true
transformers_weights: google/vit-base-patch16-224-in21k@b4569560a39a0f1af58e3ddaf17facf20ab919b0
