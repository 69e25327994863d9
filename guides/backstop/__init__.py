"""A second GP that takes over from a sparse-spectrum guide where that one would be sure and wrong."""
