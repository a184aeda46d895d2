"""The machine's GPUs as their drivers see them: one file for each vendor."""
