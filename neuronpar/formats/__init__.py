"""How stored tensors lie in files.

A format reads headers only and returns `View`s. It writes nothing: it returns a `Frame`, which the
engine fills with tensor data.
"""
