"""The replay buffer: its arguments, storage and saved state. Its operators are in `_ops/replay`."""
