import pytest

from tests.lab.product import copy_source, run_installer


@pytest.fixture
def source(tmp_path):
    return copy_source(tmp_path / "source")


@pytest.fixture
def install(lab, tmp_path):
    def run(*args, **keys):
        return run_installer("--bin-dir", tmp_path / "to/bin", "--lib-dir", tmp_path / "to/lib", *args, **keys)

    run.folder, run.executable = tmp_path / "to", tmp_path / "to/bin/cni-order"
    return run
