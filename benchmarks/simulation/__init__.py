"""Simulated machines, for what the machine at hand cannot show. Nothing here is a measurement."""
