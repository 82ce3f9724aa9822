import pytest

from neuronpar import _core


@pytest.fixture(params=_core.isas())
def isa(request):
    """Runs the test on each instruction set that this CPU offers."""
    before = _core.get_isa()
    _core.set_isa(request.param)
    yield request.param
    _core.set_isa(before)


@pytest.fixture(params=[1, 3])
def threads(request):
    _core.set_num_threads(request.param)
    yield request.param
    _core.set_num_threads(None)
