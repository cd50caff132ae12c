"""`megarun audit`: why another engine's log-probs are not the trainer's."""
