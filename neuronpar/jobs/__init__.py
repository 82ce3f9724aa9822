"""The jobs: each opens its checkpoints, makes a plan and runs it."""
