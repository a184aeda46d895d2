"""How a user starts a container: a run line, a Compose file, a Quadlet, or one that is running."""
