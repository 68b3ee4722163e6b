import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from reconciler.api.errors import UsageError
from reconciler.runtime.installer import RENDERERS, install_from_conda, install_once, install_renderers

KUSTOMIZE = {"kustomize": RENDERERS["kustomize"]}


def test_parallel_installs_agree_and_a_lost_program_comes_back(tools, tmp_path):
    prefix = tmp_path / "prefix"
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(install_from_conda, [prefix] * 2, [KUSTOMIZE] * 2)) == {prefix / "bin"}

    (prefix / "bin/kustomize").unlink()
    install_from_conda(prefix, KUSTOMIZE)
    assert subprocess.run([prefix / "bin/kustomize", "version"], capture_output=True).returncode == 0


def test_an_interrupted_installation_is_done_again_and_a_finished_one_is_not(tmp_path):
    attempts = []

    def unpack(packages):
        attempts.append(packages)
        (tmp_path / "prefix/program").touch()
        if len(attempts) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        install_once(tmp_path / "prefix", {"program": "package"}, unpack)
    for _ in range(2):
        install_once(tmp_path / "prefix", {"program": "package"}, unpack)
    assert attempts == [["package"]] * 2


def test_what_is_installed_needs_no_installer(tools, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    assert install_renderers() == tools


def test_a_missing_installer_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(UsageError, match="pip install py-rattler"):
        install_from_conda(tmp_path / "prefix", KUSTOMIZE)
