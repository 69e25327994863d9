"""`fit`, and the other trainers: of a table's networks, and of its linear model."""
