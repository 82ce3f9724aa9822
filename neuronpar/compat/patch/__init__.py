"""`patch()`: what it replaces, how it checks a replacement, and how it swaps one in."""
