"""The one read path: some rows of a source, through a recipe, into a batch."""
