"""Merging the adapters that PEFT really saves, judged by the logits of the result."""
