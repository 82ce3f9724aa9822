"""Folding a LoRA adapter into its base. `merge.merged` is the way in, and needs NumPy."""
