"""LoRA adapters, as each trainer saves them."""
