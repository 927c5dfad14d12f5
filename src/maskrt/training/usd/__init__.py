"""Training for USD: the shape dictionary, and heads on a frozen detector."""
