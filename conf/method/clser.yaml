# CLS-ER: replay guided by two weight averages
defaults: [/schema/CLSER@_here_, _self_]
name: clser
