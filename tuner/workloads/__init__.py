"""What is sent to a server, and how it is timed."""
