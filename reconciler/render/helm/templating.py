"""Fills in `${ }` templates in a child process, where time and memory can be bounded.

gotpl's own budget counts steps, and one step can allocate gigabytes or backtrack for hours.
"""

import atexit
import re
import threading
import time

import orjson

from reconciler.api.data import Object, digest
from reconciler.runtime.workers import WorkerExited, WorkerPool

_REFUSAL_SECONDS = 60
_MISSING = re.compile(r"missing key or attribute ('[\w-]+')")


class TemplateFailure(Exception):
    def __init__(self, problem: str, remedy: str, line: int = 0) -> None:
        super().__init__(problem)
        self.remedy, self.line = remedy, line


class _TemplateRunner:
    """Owns the one worker process that fills in templates.

    A template that passed a limit is refused for a while, or each cluster would wait for it again. The lock makes
    that hold for callers that were already waiting.
    """

    def __init__(self) -> None:
        self._pool = WorkerPool("reconciler.render.helm.template_worker", 1)
        self._lock = threading.Lock()
        self._refused_until: dict[str, float] = {}  # By the template's digest.
        atexit.register(self._pool.close)

    def run(self, source: str, data: Object) -> Object | None:
        """Returns the worker's reply, or None if the template passes a limit."""
        with self._lock:
            self._refused_until = {k: t for k, t in self._refused_until.items() if t > time.monotonic()}
            if self._refused_until and digest(source) in self._refused_until:
                return None
            try:
                return dict(orjson.loads(self._pool.ask(orjson.dumps([source, data]))))
            except WorkerExited:
                self._refused_until[digest(source)] = time.monotonic() + _REFUSAL_SECONDS
                return None


_TEMPLATES = _TemplateRunner()


def fill(source: str, data: Object) -> str:
    reply = _TEMPLATES.run(source, data)
    if reply is None:
        raise TemplateFailure("a template takes too much time or memory", "simplify it")
    if "text" in reply:
        return str(reply["text"])
    raise _failure(reply["error"], reply["line"], reply["function"])


def _failure(message: str, line: int, function: str) -> TemplateFailure:
    """gotpl's messages quote the template and its data, and either may be secret."""
    if missing := _MISSING.search(message):
        remedy = 'give the cluster that key, or write `get .ClusterLabels "key" | default "x"`'
        return TemplateFailure(f"there is no key {missing[1]}", remedy, line)
    if "budget exceeded" in message or "character limit" in message:
        return TemplateFailure("a template takes too many steps or is too long", "simplify it", line)
    if function and "not defined" in message:
        remedy = "only the chart's own templates may use it"
        return TemplateFailure(f"function {function} is not available in ${{ }}", remedy, line)
    if function:
        return TemplateFailure(f"function {function} failed", "check its arguments", line)
    problem = "a template names an unknown function" if "not defined" in message else "a template is invalid"
    remedy = "correct it; for a literal ${ write ${ `${` } or set helm.disablePreProcess"
    return TemplateFailure(problem, remedy, line)
