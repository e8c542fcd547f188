"""From episodes to files that are whole or untouched: saving, appending and the recorder."""
