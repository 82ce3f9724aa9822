"""The kernels in a process with other threads, forks, signals and settings."""

import os
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import neuronpar as npar
from tests.ops.twins import noise


def python(code, **env):
    env = {**{k: v for k, v in os.environ.items() if k not in ("OMP_NUM_THREADS", "NEURONPAR_ISA")}, **env}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


def test_importing_loads_neither_numpy_nor_torch():
    code = "import sys, neuronpar.ops; print({'numpy', 'torch', 'ml_dtypes'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_the_environment_lowers_the_instruction_set():
    code = "from neuronpar import _core; print(_core.get_isa())"
    assert python(code, NEURONPAR_ISA="portable").stdout == "portable\n"
    refused = python(code, NEURONPAR_ISA="mmx").stderr
    assert "ImportError: NEURONPAR_ISA is 'mmx'" in refused and "'portable'" in refused


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_thread_count_follows_affinity_and_omp_num_threads():
    code = """
        import os, neuronpar as npar
        counts = [npar.get_num_threads()]
        for value in ("1", "1,4", "9999", "many"):
            os.environ["OMP_NUM_THREADS"] = value
            counts.append(npar.get_num_threads())
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        for count in (None, 5, None):
            npar.set_num_threads(count)
            counts.append(npar.get_num_threads())
        print(counts)
    """
    cpus = min(len(os.sched_getaffinity(0)), 256)
    assert python(code).stdout == f"{[cpus, 1, 1, cpus, cpus, 1, 5, 1]}\n"


def test_a_forked_child_works_and_a_signal_interrupts():
    code = """
        import os, signal, numpy as np, neuronpar as npar
        npar.set_num_threads(3)
        x = np.arange(1 << 21)
        before = npar.fingerprint(x)
        if os.fork() == 0:
            os._exit(npar.fingerprint(npar.unshard(npar.shard(x, 4))) != before)
        print(os.wait()[1])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            npar.fingerprint(np.broadcast_to(x, (1 << 30, x.size)))  # would take days
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert python(code).stdout == "0\ninterrupted\n"


def test_calls_from_many_python_threads(threads):
    def job(seed):
        x = noise((1024, 640), np.uint32, seed)
        return np.array_equal(npar.unshard(npar.shard(x.T, 4, axis=1), axis=1), x.T)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(job, range(24)))


def test_neither_success_nor_refusal_leaks():
    x, out = np.ones((4, 6), np.float32), np.ones((4, 6), np.float16)
    calls = [
        lambda: npar.copy(out, x),
        lambda: npar.unshard(npar.shard(x, [1, 3]), out=out),
        lambda: npar.shard_of(x, 2, 1, out=out[:2]),
        lambda: npar.fingerprint(x, (1000, 1000), (2000, 2000)),
        lambda: npar.fingerprint(x, (1000, 1000)),
        lambda: npar.copy(x, x),
        lambda: npar.shard(x, [1, 1]),
        lambda: npar.shard(x, 2, out=[out, out]),
        lambda: npar.unshard([x, out]),
        lambda: npar.unshard([x, x.T]),
    ]

    def usage_after(rounds):
        for call in calls * rounds:
            with suppress(TypeError, ValueError):
                call()
        return tracemalloc.get_traced_memory()[0], [sys.getrefcount(y) for y in (x, out, x.dtype)]

    tracemalloc.start()
    try:
        (memory, references), (later_memory, later_references) = usage_after(200), usage_after(500)
    finally:
        tracemalloc.stop()
    assert later_references == references
    assert later_memory - memory < 8000  # one small object a round would be twice this
