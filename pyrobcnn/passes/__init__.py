"""Running a user's network with noise."""
