"""Drawing steps and runs of steps."""
