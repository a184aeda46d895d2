"""A virtual machine with real systemd and no network device. The host's own init is never used."""
