"""The path of a checkpoint: find and open it, change it, plan its files, write and publish them."""
