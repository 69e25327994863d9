"""What draws of f mean: each likelihood, and the predictions that they give."""
