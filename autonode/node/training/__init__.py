"""Training of a `NodeNetwork`: the trainer, the optimiser, and the fused steps for each device."""
