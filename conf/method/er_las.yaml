# ER with a logit-adjusted softmax
name: er_las
_target_: cba_lightning.methods.er_las.ERLAS
