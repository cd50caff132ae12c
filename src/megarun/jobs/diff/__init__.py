"""What changed in the weights from one save to the next."""
