"""Single values: text, numbers, flags, dates and times, and printed or packed arrays."""
