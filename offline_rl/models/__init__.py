"""Networks: encoders, memory, action distributions, the actor-critic model and its custom losses."""
