# ER with a logit-adjusted softmax
defaults: [/schema/ERLAS@_here_, _self_]
name: er_las
