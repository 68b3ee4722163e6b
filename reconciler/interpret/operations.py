"""What an interpreter can be asked, and how it can fail. `--help` imports this, so it must stay light."""

from reconciler.api.errors import ReconcilerError

OPERATIONS = (
    "health",
    "replicas",
    "components",
    "revise",
    "retain",
    "dependencies",
    "status",
    "aggregate",
    "holdsData",
)


class InterpreterError(ReconcilerError):
    """A rule failed on one object."""


class OverrunError(InterpreterError):
    """A script or an expression was stopped at its limit of time or memory."""
