"""Reading and writing images, videos, datasets and results."""
