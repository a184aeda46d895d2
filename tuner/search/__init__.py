"""Choosing what to boot next, and what wins. It deals in knobs, never in flags or processes."""
