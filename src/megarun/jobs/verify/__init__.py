"""Are two checkpoints the same model?"""
