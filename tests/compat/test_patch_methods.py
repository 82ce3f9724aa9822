"""patch() on single methods, with a small package on each side."""

import inspect
import sys
from importlib import import_module
from types import ModuleType

import pytest

import neuronpar
from neuronpar.compat.patch import hook
from neuronpar.compat.patch.targets import Target

UPSTREAM = """
class Base:
    @classmethod
    def make(cls, size, scale=2, *, unit="m"):
        return cls.__name__, size * scale, unit

    def describe(self, verbose=False):
        return "theirs"

    @staticmethod
    def count(items):
        return "theirs"

class Child(Base): ...
"""
NAMES = ["shop.goods.Base.make", "shop.goods.Base.describe", "shop.goods.Base.count"]


def make(original, cls, size, scale=2, **kwargs):
    return "ours", *original(cls, size + 1, scale, **kwargs)


class Base:
    def describe(self, verbose=False):
        return f"our {type(self).__name__}"

    @staticmethod
    def count(items):
        return len(items)


@pytest.fixture
def install(tmp_path, monkeypatch):
    ours = ModuleType("neuronpar.compat.shop")
    ours.make, ours.Base = make, Base
    monkeypatch.setitem(sys.modules, ours.__name__, ours)
    generation = (
        Target("shop.goods", "shop", ("Base.make",), wraps=True),
        Target("shop.goods", "shop", ("Base.describe", "Base.count")),
    )
    monkeypatch.setattr(hook, "SUBJECTS", ((generation,),))

    def write(source=UPSTREAM):
        (tmp_path / "shop").mkdir()
        (tmp_path / "shop/goods.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    neuronpar.patch().undo()
    del sys.modules["shop"], sys.modules["shop.goods"]


@pytest.mark.parametrize("imported_first", [False, True])
def test_methods_are_swapped_and_restored(install, imported_first):
    install()
    if imported_first:
        import_module("shop.goods")
    with neuronpar.patch() as report:
        assert neuronpar.patch().swapped == NAMES
        child = import_module("shop.goods").Child
        assert child.make(3, unit="km") == ("ours", "Child", 8, "km")
        assert list(inspect.signature(child.make).parameters) == ["size", "scale", "unit"]
        assert (child().describe(), child().count("abc")) == ("our Child", 3)
    assert report.swapped == []
    assert (child.make(3), child().describe(), child.count("")) == (("Child", 6, "m"), "theirs", "theirs")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("scale=2", "scale=3", "scale=3"),
        ("verbose=False", "verbose=False, *, width=1", "parameter width"),
        ("@classmethod", "", "not a classmethod"),
        ("@staticmethod", "", "not a staticmethod"),
    ],
)
def test_a_method_with_another_contract_is_left_with_the_rest(install, old, new, reason):
    install(UPSTREAM.replace(old, new))
    report = neuronpar.patch()
    assert (report.swapped, list(report.left)) == ([], NAMES)
    assert reason in str(report)
    assert import_module("shop.goods").Child().describe() == "theirs"
