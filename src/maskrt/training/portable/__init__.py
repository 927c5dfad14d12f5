"""Trains portable heads. docs/models.md has the commands."""
