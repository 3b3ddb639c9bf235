"""Adding many steps at once."""
