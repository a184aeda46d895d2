"""All that tune knows about llama.cpp: its files, flags, logs, memory use and HTTP API."""
