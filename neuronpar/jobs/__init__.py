"""The public calls, one in each file."""
