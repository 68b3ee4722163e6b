"""Looking at processes by id."""

import psutil


def alive(pid):
    """A zombie counts as ended: in a container, nothing may ever collect it."""
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid):
    return {child.pid for child in psutil.Process(pid).children(recursive=True)}
