"""The `segment` job: `identity` decides what a source is, and `store` commits its results."""
