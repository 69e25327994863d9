"""The defaults for images."""
