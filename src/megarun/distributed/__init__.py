"""Which rank does what, and the collectives between them."""
