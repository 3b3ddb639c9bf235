"""Layouts, dtypes, `Convert` and checks: what every other part shares."""
