from standins import unavailable, world


def model_parallel_is_initialized():
    return world.has_groups


def initialize_model_parallel(tensor_model_parallel_size=1, pipeline_model_parallel_size=1):
    """Divide the world's processes anew. As in NxD, a size is cut down to the number of processes."""
    size, rank = world.size, world.rank
    world.calls.append(
        ("initialize_model_parallel", tensor_model_parallel_size, pipeline_model_parallel_size)
    )
    tp, pp = min(tensor_model_parallel_size, size), min(pipeline_model_parallel_size, size)
    if size % (tp * pp):
        raise RuntimeError(f"{size} processes do not divide into TP {tp} and PP {pp}")
    world.tp, world.pp, world.dp = tp, pp, size // (tp * pp)
    world.tp_rank, world.dp_rank, world.pp_rank = rank % tp, rank // tp % world.dp, rank // (tp * world.dp)
    world.has_groups = True


def destroy_model_parallel():
    world.has_groups = False


def _getter(name):
    def get():
        assert world.has_groups, "the groups are not initialized"
        return getattr(world, name)

    return get


get_tensor_model_parallel_size = _getter("tp")
get_tensor_model_parallel_rank = _getter("tp_rank")
get_pipeline_model_parallel_size = _getter("pp")
get_pipeline_model_parallel_rank = _getter("pp_rank")
get_data_parallel_size = _getter("dp")
get_data_parallel_rank = _getter("dp_rank")


def get_context_model_parallel_size():
    return 1


get_data_parallel_group = unavailable("get_data_parallel_group")
get_data_parallel_replica_groups = unavailable("get_data_parallel_replica_groups")
get_pipeline_model_parallel_group = unavailable("get_pipeline_model_parallel_group")
get_pipeline_model_parallel_replica_groups = unavailable("get_pipeline_model_parallel_replica_groups")
get_tensor_model_parallel_group = unavailable("get_tensor_model_parallel_group")
get_tensor_model_parallel_replica_groups = unavailable("get_tensor_model_parallel_replica_groups")
