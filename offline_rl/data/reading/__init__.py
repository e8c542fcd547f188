"""From paths to chunks of whole episodes: sources, then names, then episodes."""
