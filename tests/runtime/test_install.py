import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from reconciler.api.errors import UsageError
from reconciler.runtime.programs import cache_dir, install, install_control_plane, install_renderers


@pytest.fixture
def empty_prefix(tools, tmp_path, monkeypatch):
    """Nothing is installed, but the downloads are shared."""
    for name in ("packages", "repodata"):
        (tmp_path / name).symlink_to(cache_dir() / name)
    monkeypatch.setenv("RECONCILER_CACHE_DIR", str(tmp_path))
    return tmp_path / "tools" / "bin"


def test_parallel_installs_keep_each_others_programs_and_a_lost_one_comes_back(empty_prefix):
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(install, [["kustomize"], ["etcd"]])) == {empty_prefix}
    assert {"kustomize", "etcd"} <= {path.name for path in empty_prefix.iterdir()}

    (empty_prefix / "kustomize").unlink()
    install(["kustomize"])
    assert subprocess.run([empty_prefix / "kustomize", "version"], capture_output=True).returncode == 0
    assert (empty_prefix / "etcd").exists()


def test_what_is_installed_needs_no_installer(tools, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    assert install_renderers() == install_control_plane() == tools


def test_a_missing_installer_says_how_to_get_it(empty_prefix, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(UsageError, match="pip install py-rattler"):
        install_renderers()


def test_an_unknown_program_is_refused():
    with pytest.raises(UsageError, match="cannot install vim; choose from etcd"):
        install(["vim"])
