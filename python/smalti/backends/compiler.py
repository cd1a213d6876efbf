"""PyTorch imports this module, and tells Triton's releases apart by what it lacks."""
