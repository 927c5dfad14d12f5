"""One reader for each image format that needs more than `PIL.Image.open`."""
