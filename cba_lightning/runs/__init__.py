"""What surrounds training: identity, folder, checkpoints, progress and W&B."""
