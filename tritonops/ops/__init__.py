"""The operators: for each its checks, schema, fake, gradient, torch twin and kernel plan."""
