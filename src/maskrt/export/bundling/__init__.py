"""Assembling graphs into a bundle, and validating it."""
