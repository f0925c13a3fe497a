"""Following the pods, and stopping them."""
