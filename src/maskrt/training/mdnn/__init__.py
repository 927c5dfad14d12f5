"""Training for MDNN: the preset's heads, and the paper's two networks."""
