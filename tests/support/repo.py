"""Real Git repositories, made with the git program."""

import os
import shutil
import subprocess

from reconciler.api.yaml_writer import write_documents

_IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Test"), ("EMAIL", "test@example.com"))
}


def write_files(folder, files):
    """Writes text, bytes, a document or a list of documents to each path. None deletes a file or folder."""
    for name, content in files.items():
        path = folder / name
        if content is None:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            continue
        if isinstance(content, dict | list):
            content = write_documents([content] if isinstance(content, dict) else content)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


class Repo:
    def __init__(self, path):
        self.path, self.url = path, path.as_uri()
        path.mkdir(parents=True)
        self.git("init", "--initial-branch=main")

    def git(self, *arguments, input=None):
        """The standard output of git, stripped."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", **_IDENTITY}
        done = subprocess.run(
            ["git", *arguments], cwd=self.path, env=env, input=input, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    @property
    def head(self):
        return self.git("rev-parse", "HEAD")

    def commit(self, files=None, message="Change"):
        """Commits `files` (see `write_files`) and any other change in the folder. Returns the commit's id."""
        write_files(self.path, files or {})
        self.git("add", "--all", "--force")
        self.git("commit", "--allow-empty", "--message", message)
        return self.head

    def move(self, source, destination):
        """Moves a file or folder and commits that. Returns the commit's id."""
        (self.path / destination).parent.mkdir(parents=True, exist_ok=True)
        self.git("mv", source, destination)
        return self.commit(message="Move")
