import os
import shutil

import pytest


@pytest.fixture
def copy(tmp_path):
    def copied(case, name="sharded"):
        shutil.copytree(case / "sharded", tmp_path / name, copy_function=shutil.copyfile)
        for folder, _, _ in os.walk(tmp_path / name):
            os.chmod(folder, 0o755)
        return tmp_path / name

    return copied
