"""The child process of `templating`: one JSON request a line, one reply a line, until its input closes."""

import re
import resource
import signal
import sys
from functools import lru_cache

import gotpl
import orjson
from gotpl.funcs import sprig

from reconciler.model import limits
from reconciler.model.data import Object
from reconciler.render.helm.actions import UNSTABLE

_CPU_SECONDS = 2
_MEMORY_BYTES = 512 * limits.MIB
# A value that changed on every pass would redeploy for ever.
_FUNCTIONS = {
    name: call for name, call in sprig.hermetic_text_func_map().items() if not UNSTABLE.fullmatch(name)
}
_KNOWN = {*sprig.text_func_map(), "include", "tpl", "toYaml", "required", "lookup"}
_VERSION_PARTS = ("Major", "Minor", "Patch", "Prerelease", "Metadata", "Original", "Compare")


@lru_cache(maxsize=256)
def _compile(source: str) -> gotpl.Template:
    policy = gotpl.SandboxPolicy(
        allow_functions=_FUNCTIONS,
        allow_attributes=_VERSION_PARTS,
        allow_methods=_VERSION_PARTS,
        allow_properties=_VERSION_PARTS,
    )
    return gotpl.Template(
        source, delimiters=("${", "}"), functions=_FUNCTIONS, missing_key="error", sandbox=policy
    )


def _answer(source: str, data: Object) -> Object:
    try:
        return {"text": _compile(source).render(data)}
    except gotpl.TemplateError as error:
        function = next((name for name in re.findall(r"function '(\w+)'", str(error)) if name in _KNOWN), "")
        return {"error": str(error), "line": getattr(error, "line", None) or 0, "function": function}


def main() -> None:
    if sys.platform == "linux":  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # The signal ends the process, even inside C code.
        sys.stdout.buffer.write(orjson.dumps(_answer(*orjson.loads(request))) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
