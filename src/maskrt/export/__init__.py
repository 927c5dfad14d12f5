"""Exports models as bundles."""
