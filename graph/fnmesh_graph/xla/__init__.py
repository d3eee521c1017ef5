"""What the attributes of the Xla ops hold: dimension numbers, scalar computations and StableHLO modules."""
