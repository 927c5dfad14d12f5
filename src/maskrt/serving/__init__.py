"""The HTTP server, standalone or on Ray Serve."""
