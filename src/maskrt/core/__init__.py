"""Types and utilities shared by all other packages."""
