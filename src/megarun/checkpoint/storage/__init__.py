"""Where the bytes are. Each reader gives lazy tensors under their saved names."""
