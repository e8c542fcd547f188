"""Single values: text, numbers, flags, dates and times, and packed arrays."""
