"""`improve`: from logs to the best policy that they can vouch for."""
