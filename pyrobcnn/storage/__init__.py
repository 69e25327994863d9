"""The file format, its migrations, and atomic writes."""
