from . import layers, parallel_state, utils  # noqa: F401
