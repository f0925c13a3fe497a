"""Stand-ins for what people run on top of k3s. Each does what its original's source does in a shutdown, and no more."""
