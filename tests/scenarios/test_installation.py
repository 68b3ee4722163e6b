"""The package as users get it."""

import shutil
import subprocess
import sys

from tests.support import objects as o
from tests.support.repo import write_files


def test_a_wheel_built_from_a_git_url_works_outside_the_checkout(repo, environment, pytestconfig, tmp_path):
    for name in ("reconciler", "samples"):
        shutil.copytree(
            pytestconfig.rootpath / name, repo.path / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    repo.commit(
        {name: (pytestconfig.rootpath / name).read_bytes() for name in ("pyproject.toml", "README.md")}
    )
    site = tmp_path / "site"

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment({"PYTHONPATH": site}), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-index")
    run(*pip, "wheel", *offline, "--no-build-isolation", f"git+{repo.url}")
    run(*pip, "install", *offline, "--no-compile", "--target", site, *tmp_path.glob("*.whl"))
    assert run(sys.executable, "-c", "import reconciler; print(reconciler.__file__)").startswith(str(site))

    # Each of these needs a file that is not Python: a sample, a shipped rule, and the Lua sandbox.
    program = site / "bin" / "reconciler"
    assert "kind: ConfigMap" in run(program, "render", site / "reconciler/sandbox/samples/apps/settings")
    objects = [o.manifest("keda.sh/v1alpha1", "ScaledObject", "a"), o.manifest("a.example/v1", "Kiln", "a")]
    write_files(
        tmp_path, {"objects.yaml": objects, "rules/a.example/Kiln/health.lua": 'return {status = "Degraded"}'}
    )
    shipped, scripted = run(
        program, "interpret", "health", "objects.yaml", "--interpreters", "rules"
    ).splitlines()
    assert "Progressing" in shipped and "Degraded" in scripted
