"""Reading how a server is launched today, from a pasted command or a systemd unit."""
