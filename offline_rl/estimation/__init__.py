"""Off-policy evaluation: how good a policy is, judged from another policy's logs."""
