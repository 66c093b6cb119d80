# iCaRL: herding and nearest-mean prediction
defaults: [/schema/ICaRL@_here_, _self_]
name: icarl
