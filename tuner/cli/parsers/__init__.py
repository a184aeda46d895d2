"""Each command's options."""
