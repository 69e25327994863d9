"""Training, prediction, and the file format."""
