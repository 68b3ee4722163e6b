from reconciler.api.config import GitRepo


def git_repo(url, api_version="reconciler.gitops/v1", **spec):
    document = {"apiVersion": api_version, "metadata": {"name": "app"}, "spec": {"repo": str(url), **spec}}
    return GitRepo.model_validate(document)


def files(snapshot, folder=""):
    """Every file's text, by path."""
    found = {}
    for name, entry in snapshot.tree.listing(folder).items():
        if entry.kind == "dir":
            found |= files(snapshot, f"{folder}{name}/")
        else:
            found[folder + name] = snapshot.tree.objects.blob(entry.id).decode()
    return found
