"""What the layouts share in reading and writing an optimizer's state."""
