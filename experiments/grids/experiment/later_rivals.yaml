# @package _global_
# OCM and OnPro beside ER, at a size for a CPU. Point data.root to a tenth of CIFAR-10.
backbone:
  width: 16
data:
  validation: 0.1
buffer: 200
eval:
  every: 0
grids:
  - protocol: ocm
    method: [er, ocm]
    cba.enabled: [false, true]
  - protocol: onpro
    method: [er, onpro]
    cba.enabled: [false, true]
