"""Describes how a Flux source wants its chart to be fetched and changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class ChartOrigin:
    """What a HelmChart, HelmRepository or OCIRepository says beyond the chart's address and version."""

    path: str = ""  # The file that names the chart, for messages.
    line: int | None = None
    secret: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # The data of `secretRef`.
    # This is the data of `certSecretRef`.
    certificates: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    pass_credentials: bool = False  # Whether archives on other hosts get the credentials too.
    insecure: bool = False  # Whether an OCI registry is reached over plain HTTP.
    semver_filter: str = ""  # A range sees only the tags in which this pattern is found.
    media_type: str = ""  # The type of the OCI layer that holds the chart.
    uses_repo_credentials: bool = False  # Whether `helmSecretName` applies when there is no `secret`.
    # These replace values.yaml. They start from the top of a remote chart, or of a local chart's tree.
    values_files: tuple[str, ...] = ()
    ignore_missing_values_files: bool = False
    version_suffix: str = ""  # This replaces the build metadata of the chart's version.
    # The chart is an OCIRepository's artifact, whose digest becomes the build metadata of its version.
    tracks_digest: bool = False
