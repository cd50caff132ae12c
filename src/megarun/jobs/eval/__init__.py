"""`megarun eval`: measures every save of a run, and reports on them."""
