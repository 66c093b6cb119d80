# Resized crop, flip and greying
name: crop_grey
_target_: cba_lightning.stream.crop_grey.CropAndGrey
