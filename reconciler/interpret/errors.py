"""The one failure that interpreting an object can give."""

from reconciler.model.errors import ReconcilerError


class InterpreterError(ReconcilerError):
    """A rule failed on one object."""
