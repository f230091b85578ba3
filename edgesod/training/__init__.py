"""The training loop, losses, augmentation and recipes."""
