# Resize to data.size, then crop, flip and AutoAugment
defaults: [/schema/AutoAugment@_here_, _self_]
policy: ${cba.if_in:${data.name},[cifar10,cifar100],cifar10,${cba.if_in:${data.name},[cub200],none,imagenet}}
