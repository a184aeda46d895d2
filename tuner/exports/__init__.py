"""A stored result in, a way to launch it out."""
