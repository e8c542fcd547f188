"""A model of the logged process: what follows an action, what it pays, and how far the logs can speak for it."""
