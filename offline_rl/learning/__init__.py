"""One update: losses to gradients to optimizers, traced or compiled, alone or in a team of learners."""
