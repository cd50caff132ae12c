"""What the stand-ins have in common: devices, ranks, seeds and trainers."""
