"""Reads the three ways in which a kustomization asks for a Helm chart, and gives them all one form."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from reconciler.api.data import Object, dig
from reconciler.api.errors import InputError
from reconciler.api.fleet import ReleaseName
from reconciler.api.schema import Spec, matching, parse
from reconciler.api.yaml_reader import Document, Path

_DEFAULT_HOME = "charts"
_NO_HELM_HOME = "credentials for charts come from the GitRepo's helmSecretName"
_IGNORED = "kustomize ignores it too, so move the chart to helmCharts"

_ARGUMENT = re.compile(r"[^\x00-\x1f]{0,400}")
_Argument = Annotated[str, matching(_ARGUMENT.pattern, "one line of at most 400 characters")]
_Name = Annotated[_Argument, Field(min_length=1)]
ValuesMerge = Literal["", "override", "merge", "replace"]


class HelmChart(Spec):
    """An item of `helmCharts`."""

    closed = True
    inert: ClassVar[Mapping[str, str]] = {"debug": ""}

    name: _Name
    version: _Argument = ""
    repo: str = Field(default="", repr=False)  # May hold a password.
    devel: bool = False
    release_name: ReleaseName = ""
    name_template: _Argument = ""
    namespace: _Argument = ""
    values_file: str = ""
    values_inline: Object = Field(default={}, repr=False)
    values_merge: ValuesMerge = ""
    additional_values_files: list[str] = Field(default=[], max_length=100)
    include_crds: bool = Field(default=False, alias="includeCRDs")
    skip_hooks: bool = False
    skip_tests: bool = False
    api_versions: list[_Argument] = Field(default=[], max_length=2000)
    kube_version: _Argument = ""


class _Generator(HelmChart):
    """The settings of a HelmChartInflationGenerator."""

    closed = False
    inert: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("apiVersion", "kind", "metadata", "debug"), ""),
        "configHome": _NO_HELM_HOME,
    }

    chart_home: str = ""


class _OldChart(Spec):
    """An item of the deprecated `helmChartInflationGenerator`."""

    closed = True
    inert: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("chartRepoName", "helmBin", "releaseNamespace", "extraArgs"), _IGNORED),
        "helmHome": _NO_HELM_HOME,
    }

    chart_name: _Name
    chart_version: _Argument = ""
    chart_repo_url: str = Field(default="", repr=False)
    chart_home: str = ""
    values: str = ""
    values_local: Object = Field(default={}, repr=False)
    values_merge: ValuesMerge = ""
    release_name: ReleaseName = ""

    def converted(self) -> HelmChart:
        return HelmChart(
            name=self.chart_name,
            version=self.chart_version,
            repo=self.chart_repo_url,
            values_file=self.values,
            values_inline=self.values_local,
            values_merge=self.values_merge,
            release_name=self.release_name,
        )


class _Globals(Spec):
    closed = True
    inert: ClassVar[Mapping[str, str]] = {"configHome": _NO_HELM_HOME}

    chart_home: str = ""


class _HelmFields(Spec):
    helm_charts: list[HelmChart] = []
    helm_globals: _Globals | None = None
    helm_chart_inflation_generator: list[_OldChart] = []


@dataclass(frozen=True, slots=True, kw_only=True)
class ChartEntry:
    """One request for a chart, with the place where it is written."""

    settings: HelmChart
    chart_home: str
    inherited_namespace: str = ""  # The `namespace` of a kustomization.
    document: Document
    at: Path = ()

    def __post_init__(self) -> None:
        if self.settings.release_name and self.settings.name_template:
            raise self.error("nameTemplate", "both releaseName and nameTemplate are set", remedy="keep one")
        if not _ARGUMENT.fullmatch(self.inherited_namespace):
            raise self.error("name", "the kustomization's namespace is not a name", remedy="correct it")

    @property
    def line(self) -> int:
        return self.document.locate(self.at)[0]

    @property
    def namespace(self) -> str:
        return self.settings.namespace or self.inherited_namespace

    @property
    def folder(self) -> str:
        """Where kustomize looks for the chart, and would unpack it, seen from the kustomization's folder."""
        chart = self.settings
        versioned = f"{chart.name}-{chart.version}" if chart.repo and chart.version else "."
        return posixpath.normpath(f"{self.chart_home or _DEFAULT_HOME}/{versioned}/{chart.name}")

    @property
    def generator_name(self) -> str:
        """The `metadata.name` of a HelmChartInflationGenerator, or an empty string for an item of a list."""
        return "" if self.at else str(dig(self.document.value, "metadata", "name") or "")

    def error(self, key: str, problem: str, *, remedy: str) -> InputError:
        return self.document.error((*self.at, key), problem, remedy=remedy)


def listed_charts(helm_fields: Document, namespace: str, warnings: list[str]) -> list[ChartEntry]:
    """Returns the charts of a kustomization, given a copy of it that has only the keys about Helm."""
    fields = parse(_HelmFields, helm_fields, warnings)
    _refuse_run_together(helm_fields)
    old = fields.helm_chart_inflation_generator
    old_home = next((chart.chart_home for chart in reversed(old) if chart.chart_home), "")
    home = fields.helm_globals.chart_home if fields.helm_globals else old_home
    lists = {
        "helmCharts": fields.helm_charts,
        "helmChartInflationGenerator": [chart.converted() for chart in old],
    }
    return [
        ChartEntry(
            settings=chart,
            chart_home=home,
            inherited_namespace=namespace,
            document=helm_fields,
            at=(key, index),
        )
        for key, charts in lists.items()
        for index, chart in enumerate(charts)
    ]


def generated_chart(generator: Document, warnings: list[str]) -> ChartEntry:
    """Returns the chart of a HelmChartInflationGenerator, which inherits no namespace."""
    settings = parse(_Generator, generator, warnings)
    return ChartEntry(settings=settings, chart_home=settings.chart_home, document=generator)


def _refuse_run_together(helm_fields: Document) -> None:
    """Raises if a forgotten `- ` has made one item of two charts, since the first chart's objects would be lost."""
    lists = (listed for listed in helm_fields.value.values() if isinstance(listed, list))
    items = {id(item) for listed in lists for item in listed}
    for repeat in helm_fields.repeated_keys:
        renames = repeat.key in ("name", "chartName") and repeat.overwritten != repeat.holder[repeat.key]
        if renames and id(repeat.holder) in items:
            problem = "a second chart overwrites the one above it"
            raise InputError(helm_fields.path, repeat.line, problem, remedy="start each chart with '- '")
