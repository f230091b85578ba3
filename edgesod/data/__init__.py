"""Data sets, images, preprocessing and generated scenes."""
