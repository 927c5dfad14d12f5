"""Trains the large portable head on a CPU. docs/models.md has the command."""
