"""Training of shape dictionaries and heads. Requires the `train` extra."""
