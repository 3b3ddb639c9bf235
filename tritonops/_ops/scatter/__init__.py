"""Writing rows through an index."""
