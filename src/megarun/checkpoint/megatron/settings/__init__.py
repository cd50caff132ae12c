"""What a save says of its model."""
