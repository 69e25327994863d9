"""The sparse-spectrum GP, and the GPyTorch baselines."""
