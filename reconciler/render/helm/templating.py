"""Fills in `${ }` templates in a child process, where time and memory can be bounded.

gotpl's own budget counts steps, and one step can allocate gigabytes or backtrack for hours.
"""

import atexit
import contextlib
import os
import re
import subprocess
import sys
import threading
import time

import orjson

from reconciler.api.data import Object, digest

_REST_SECONDS = 60
_MISSING = re.compile(r"missing key or attribute ('[\w-]+')")


class TemplateFailure(Exception):
    def __init__(self, problem: str, remedy: str, line: int = 0) -> None:
        super().__init__(problem)
        self.remedy, self.line = remedy, line


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        # A template that killed the worker is refused for a while, or each cluster would wait for it again.
        self._refused_until: dict[str, float] = {}
        atexit.register(self._stop)

    def ask(self, source: str, data: Object) -> Object | None:
        with self._lock:
            self._refused_until = {k: t for k, t in self._refused_until.items() if t > time.monotonic()}
            if self._refused_until and digest(source) in self._refused_until:
                return None
            if reply := self._exchange(orjson.dumps([source, data])):
                return dict(orjson.loads(reply))
            self._refused_until[digest(source)] = time.monotonic() + _REST_SECONDS
            return None

    def _exchange(self, request: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "reconciler.render.helm.template_worker"],
                env={"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        reply = b""
        try:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(request + b"\n")
                self._process.stdin.flush()
                reply = self._process.stdout.readline()
        finally:
            if not reply:  # Also when interrupted: the next caller must not get this answer.
                self._stop()
        return reply

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


_worker = _Worker()


def fill(source: str, data: Object) -> str:
    reply = _worker.ask(source, data)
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
