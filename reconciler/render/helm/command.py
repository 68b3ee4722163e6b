"""One run of `helm template`."""

import asyncio
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from reconciler.api.data import Object, encode
from reconciler.api.fleet import Helm
from reconciler.render.helm.failures import explain
from reconciler.render.helm.output import read_output
from reconciler.render.helm.sealed import Chart
from reconciler.render.helm.values import unstable_in
from reconciler.render.job import Context, Rendered
from reconciler.runtime import programs

# JSON may hold these as they are, but YAML, as which helm reads it, refuses or folds them.
_NOT_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


async def run_helm(chart: Chart, helm: Helm, context: Context, folder: Path) -> Rendered:
    """`folder` holds the chart under `chart/`."""
    output = f"output-{secrets.token_hex(8)}"
    per_cluster = chart.per_cluster or bool(unstable_in(context.values))
    warnings, looked_up = list(chart.warnings), []

    async def run(flags: Sequence[str], env: dict[str, str]) -> programs.Finished:
        # After `--` nothing is a flag.
        arguments = ["template", *_flags(helm, context), *flags, "--", context.release_name, "./chart"]
        return await programs.run("helm", arguments, cwd=folder, stdin=_values(context.values), env=env)

    if context.cluster is None:
        finished = await run([], {})
        if chart.looks_up:
            warnings.append(f"{chart.path or '.'}: with no cluster to ask, `lookup` finds nothing")
    else:
        from reconciler.render.helm.relay import Relay  # aiohttp's server is slow to import.

        await asyncio.to_thread(_divert_output, chart, folder / output)
        relay = Relay(context.cluster, chart, lookups=per_cluster)
        async with relay.serving() as url:
            flags = ["--dry-run=server", "--take-ownership", f"--output-dir={output}"]
            # helm would sync a cache file to disk for every API group, and passes over a failure to.
            finished = await run(flags, {"HELM_KUBEAPISERVER": url, "KUBECACHEDIR": os.devnull})
        looked_up = relay.secrets
    if finished.status != 0:
        raise await asyncio.to_thread(explain, finished.stderr, chart, [context.values, *looked_up])
    objects, crds = await asyncio.to_thread(read_output, finished.stdout, chart, output)
    return Rendered(objects=objects, chart_crds=crds, warnings=warnings, sensitive=bool(looked_up))


def _flags(helm: Helm, context: Context) -> list[str]:
    optional = {
        "--is-upgrade": context.upgrade,
        "--enable-dns": not helm.disable_dns,
        "--skip-schema-validation": helm.skip_schema_validation,
    }
    always = [f"--namespace={context.namespace}", "--values=-", "--include-crds"]
    return [*always, *(flag for flag, wanted in optional.items() if wanted)]


def _values(values: Object) -> bytes:
    return _NOT_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", encode(values).decode()).encode() + b"\n"


def _divert_output(chart: Chart, output: Path) -> None:
    """Makes every file that `--output-dir` may write a link to helm's standard output.

    With a server, helm refuses to print an object whose kind is not served yet, but it does not check what
    it writes to files. The links keep rendered Secrets off the disk.
    """
    for name in chart.templates:
        link = output / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to("/dev/stdout")
