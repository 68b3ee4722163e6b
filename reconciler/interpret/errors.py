"""How interpreting an object can fail."""

from reconciler.api.errors import ReconcilerError


class InterpreterError(ReconcilerError):
    """A rule failed on one object."""


class OverrunError(InterpreterError):
    """A script or an expression was stopped at its limit of time or memory."""
