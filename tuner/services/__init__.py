"""A llama-server that systemd runs: its state, its files, and whether it answers."""
