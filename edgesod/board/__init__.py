"""On the device: building and checking engines, and finding what is missing."""
