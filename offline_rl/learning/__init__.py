"""One update: losses to gradients to optimizers, traced or compiled, alone or on several replicas."""
