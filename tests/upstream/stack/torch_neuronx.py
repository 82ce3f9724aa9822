import sys

from standins import declare, unavailable, world

__path__ = []
DataParallel = unavailable("DataParallel")
declare(__name__, {"utils": ""})
sys.modules["torch_neuronx.utils"].get_platform_target = lambda: world.platform
