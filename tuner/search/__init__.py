"""Choosing what to boot next, and what wins. It deals in knobs, never in flags or processes."""

USUAL_TRIALS = 14
"""Enough for the likely openings. A larger budget is a wish to explore beyond them."""
