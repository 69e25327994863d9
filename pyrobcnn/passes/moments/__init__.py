"""Running a network on means and variances in place of draws."""
