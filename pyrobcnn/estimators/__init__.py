"""Choosing and training a model for a table or a set of images."""
