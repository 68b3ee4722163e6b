"""A local Git repository that needs no git program."""

from pathlib import Path

from dulwich.repo import Repo

_AUTHOR = b"reconciler sandbox <sandbox@example.com>"


class Repository:
    def __init__(self, folder: Path) -> None:
        """Makes a repository of a folder, and commits the files that it holds."""
        self.folder, self.url = folder, folder.as_uri()
        files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        Repo.init(folder, default_branch=b"main").close()
        self.commit("Add the first files", *files)

    def commit(self, message: str, *paths: str) -> str:
        with Repo(self.folder) as repo:
            tree = repo.get_worktree()
            tree.stage(paths)
            made = tree.commit(message.encode(), _AUTHOR, _AUTHOR, sign=False, no_verify=True)
        self.head = made.decode()
        return self.head

    def edit(self, path: str, old: str, new: str) -> str:
        """Replaces text in one file, and returns the commit that does so."""
        file = self.folder / path
        file.write_text(file.read_text().replace(old, new))
        return self.commit(f"Change {path}", path)
