"""A running trainer's tensors: finding them, filling them, and moving them between ranks."""
