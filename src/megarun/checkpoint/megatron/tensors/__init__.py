"""What a save holds, under Megatron Core's names and then canonical ones."""
