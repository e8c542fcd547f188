"""`improve`: from logs to the best policy that held-out episodes show to be better."""
