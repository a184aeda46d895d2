"""Deciding what goes on which GPU without booting anything."""
