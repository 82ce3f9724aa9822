from standins import unavailable, world

EmbeddingUtility = unavailable("EmbeddingUtility")


def divide(numerator, denominator):
    assert numerator % denominator == 0, f"{denominator} does not divide {numerator}"
    return numerator // denominator


def get_local_world_size():
    return world.size


def move_model_to_device(model, device):
    model.to(device)


def move_all_tensor_to_cpu(data, convert=True):
    return data
