"""The manual's tables and curves, from the result files alone."""
