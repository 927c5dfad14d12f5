"""Adds model-labelled masks to a dataset of boxes."""
