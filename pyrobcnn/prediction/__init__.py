"""From a model and its guide to predictions, samples and saved files."""
