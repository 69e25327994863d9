"""What models and guides share."""
