"""From labelled images to batches: tasks, their order, and augmentation."""
