"""A model of the logged process: what follows an action, its reward, and how far the logs support that."""
