"""A prior on any network, and the built-in networks."""
