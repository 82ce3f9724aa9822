from standins import world


def world_size():
    return world.size


def global_ordinal():
    return world.rank


def device_type():
    return "NEURON"


local_ordinal = global_ordinal
