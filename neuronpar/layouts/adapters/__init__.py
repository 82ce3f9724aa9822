"""LoRA adapters. They have no table: their logical tensors are whatever they store, under PEFT's names."""
