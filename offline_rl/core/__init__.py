"""The vocabulary of every other folder: batches, spaces, returns, options and errors. No torch."""
