"""Works out what a chart's output depends on, so that clusters can share its renders."""

import contextlib
import json
import marshal
import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from reconciler.api import limits
from reconciler.api.data import dig, digest, digest_bytes
from reconciler.api.errors import InputError
from reconciler.api.tree import refuse_placeholder
from reconciler.api.yaml_reader import Document, read_documents
from reconciler.render.helm.actions import TemplateUsage, is_portable, reads_revision, strings
from reconciler.render.helm.crd_files import CrdFiles
from reconciler.render.helm.package import SOURCE, Package
from reconciler.render.job import ANY_API, IS_UPGRADE, KUBE_VERSION
from reconciler.sources.charts.ignore import is_hidden

_SCHEMA = "values.schema.json"
_PROSE = re.compile(r"(?i)(README|LICEN[CS]E|CHANGELOG|NOTICE|OWNERS)[^/]*|([^/]*|docs/.*)\.md|[^/]*\.lock")
_FOR_TOOLS = re.compile(r"\.helmignore|\.git.*")
_LITTER = re.compile(r"(\.sw[a-p]|~|/\.?#[^/]*|\.DS_Store|\.gitkeep)\Z")  # These come and go with no meaning.
_SUBCHART_FOLDERS = re.compile(r"\A(charts/[^/]+/)+")
_QUOTED_API = re.compile(rb'["`]((?:[a-z][a-z0-9.-]{0,252}/)?v\d\w{0,20}(?:/[A-Z]\w{0,62})?)["`]')
_COMPUTED_API = re.compile(rb'APIVersions(?!\.Has {1,9}["`])')

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DRAFTS = re.compile(r"https?://json-schema\.org/(draft-0[467]/|draft/2019-09/|draft/2020-12/)?schema#?")


@dataclass(frozen=True, slots=True, kw_only=True)
class Chart:
    """A chart with all its dependencies, ready to render."""

    digest: str  # Covers the files that can affect the output.
    unstable: frozenset[str]  # The functions that it calls which answer differently for equal inputs.
    questions: frozenset[str]  # What it asks of `.Capabilities` and `.Release`; see `_questions`.
    counts_revisions: bool  # Whether it reads `.Release.Revision`.
    portable: bool  # Whether one render can serve every namespace.
    floating: bool  # Whether loading it again may give a newer chart, with no commit.
    reads: frozenset[str]  # Folders of the repository, outside the chart, that went into it.
    ignored: tuple[str, ...]  # The files and folders that would count, but for helm's ignore rules.
    reads_hidden: bool  # Whether a hidden file counts.
    path: str
    origins: Mapping[str, str] = field(repr=False)  # helm's name for a chart's folder -> ours.
    templates: frozenset[str] = field(repr=False)  # By helm's names, and including `crds/`.
    own_kinds: tuple[str, ...] = field(repr=False)  # Each `group/version/Kind` that `crds/` surely defines.
    # Subcharts that values can turn off define these. They are known only if the chart asks for them.
    optional_kinds: tuple[str, ...] = field(repr=False)
    crd_files: CrdFiles = field(repr=False, compare=False)
    warnings: tuple[str, ...]
    packed: bytes = field(repr=False)  # Compressed, because thousands of charts may be held at once.

    @property
    def per_cluster(self) -> bool:
        """Whether the chart looks objects up, or uses randomness or the time."""
        return bool(self.unstable)

    @property
    def looks_up(self) -> bool:
        return "lookup" in self.unstable

    @property
    def ignored_digest(self) -> str:
        """A digest of `ignored` that stays the same when the chart moves. It is empty if nothing is ignored."""
        names = [posixpath.relpath(f"/{path}", f"/{self.path}") for path in self.ignored]
        return digest(names) if names else ""

    def files(self) -> dict[str, bytes]:
        files: dict[str, bytes] = marshal.loads(zlib.decompress(self.packed))
        return files

    def locate(self, source: str) -> tuple[str, str]:
        """Turns helm's name of a file into its path in the repository, and its path within its own chart."""
        folder = source
        while folder and folder not in self.origins:
            folder = folder.rpartition("/")[0]
        inner = source[len(folder) :].lstrip("/")
        return posixpath.join(self.origins.get(folder, self.path), inner), inner


def analyse(root: Package, *, floating: bool, reads: Iterable[str]) -> Chart:
    packages = list(root.walk())
    warnings = tuple(warning for _, package in packages for warning in _drop_unsafe_schema(package))
    usage = _scan_templates([package for _, package in packages])
    for _, package in packages:
        _refuse_missing_content(package, usage)
    files = {folder + name: data for folder, package in packages for name, data in package.files.items()}
    relevant = {
        folder + name: digest_bytes(data)
        for folder, package in packages
        for name, data in package.files.items()
        if SOURCE.fullmatch(name) or _is_readable(name, usage)
    }
    named = _helm_names(root)
    crd_files = CrdFiles()
    kinds = {kind for _, package, always in named if always for kind in _kinds_of(package, crd_files)}
    questions = frozenset(_questions(data for name, data in files.items() if name in relevant))
    ignored = [
        posixpath.join(package.path, name)
        for _, package in packages
        for name in package.ignored
        if _would_count(name, usage) and not _LITTER.search(name)
    ]
    return Chart(
        digest=digest(relevant),
        unstable=frozenset(usage.unstable),
        questions=questions,
        counts_revisions=any(reads_revision(files[name]) for name in relevant if "NOTES.txt" not in name),
        portable=not usage.unstable and is_portable({name: files[name] for name in relevant}),
        floating=floating,
        reads=frozenset(reads),
        ignored=tuple(sorted(ignored)),
        reads_hidden=any(map(is_hidden, relevant)),
        path=root.path,
        origins={name: package.path for name, package, _ in named},
        templates=frozenset(
            f"{name}/{file}"
            for name, package, _ in named
            for file in package.files
            if file.startswith(("templates/", "crds/")) and not re.match(r"templates/(.*/)?_[^/]*$", file)
        ),
        own_kinds=tuple(sorted(kinds)),
        optional_kinds=tuple(sorted(_optional_kinds(named, questions, crd_files) - kinds)),
        crd_files=crd_files,
        warnings=warnings,
        packed=zlib.compress(marshal.dumps(files), 1),
    )


def _helm_names(root: Package) -> list[tuple[str, Package, bool]]:
    named = []
    files = 0
    for entry in root.names(root.name):
        named.append(entry)
        files += len(entry[1].files)
        if files > limits.BUNDLE_FILES:
            problem = f"aliases expand the chart to more than {limits.BUNDLE_FILES:,} files"
            raise InputError(posixpath.join(root.path, "Chart.yaml"), None, problem, remedy="use fewer")
    return named


def _refuse_missing_content(package: Package, usage: TemplateUsage) -> None:
    """Checks only the files that helm reads: a logo in Git LFS does no harm, nor does an editor's swap file."""
    if package.home is None:  # An archive holds what its author packed.
        return
    for name, error in package.unreadable.items():
        if _would_count(name, usage):
            raise error
    read_by_templates = tuple(usage.file_prefixes)
    for name, data in package.files.items():
        if SOURCE.fullmatch(name) or name.startswith(read_by_templates):
            refuse_placeholder(data, posixpath.join(package.path, name))


def _would_count(name: str, usage: TemplateUsage) -> bool:
    """Whether helm or a template would read a file or folder that was passed over, perhaps in a subchart."""
    inner = _SUBCHART_FOLDERS.sub("", name)
    if SOURCE.fullmatch(inner) or re.fullmatch(r"|charts/([^._].*\.tgz)?", inner):
        return True
    return any(inner.startswith(prefix) or prefix.startswith(inner) for prefix in usage.file_prefixes)


def _drop_unsafe_schema(package: Package) -> list[str]:
    """Removes a schema that refers to another file or URL, and returns the warning.

    helm would follow the reference with the daemon's rights, and quote what it finds.
    """
    path = posixpath.join(package.path, _SCHEMA)
    if _SCHEMA not in package.files or not _refers_outside(package.files[_SCHEMA], path):
        return []
    del package.files[_SCHEMA]
    return [f"{path}: values are not checked, because the schema refers to another file or URL"]


def _scan_templates(packages: list[Package]) -> TemplateUsage:
    usage = TemplateUsage()
    files = [(package.path, name, data) for package in packages for name, data in package.files.items()]
    templated = [(path, name, data) for path, name, data in files if b"{{" in data]
    for _, name, data in templated:
        if name.startswith("templates/"):
            usage.scan(data.decode(errors="replace"))
    if not usage.tpl:
        return usage
    # Through `tpl`, values and data files are templates too. Values come first: they may name files.
    for path, name, data in templated:
        if name == "values.yaml":
            for document in read_documents(data, posixpath.join(path, name)):
                for text in strings(document.value):
                    usage.scan(text)
    for _, name, data in templated:
        if not SOURCE.fullmatch(name) and _is_readable(name, usage):
            usage.scan(data.decode(errors="replace"))
    return usage


def _questions(files: Iterable[bytes]) -> Iterator[str]:
    """Yields what templates ask of the cluster. Each quoted API version counts, since a helper may ask for it."""
    templates = [data for data in files if b"{{" in data]
    asks_for_apis = any(b"APIVersions" in data for data in templates)
    for data in templates:
        if b"KubeVersion" in data:
            yield KUBE_VERSION
        if b"IsUpgrade" in data or b"IsInstall" in data:
            yield IS_UPGRADE
        if asks_for_apis:
            yield from (api.decode() for api in _QUOTED_API.findall(data))
            if _COMPUTED_API.search(data):
                yield ANY_API


def _is_readable(name: str, usage: TemplateUsage) -> bool:
    """Whether a template can read a data file. With `tpl`, values could name any but prose and tools' files."""
    if name.startswith(tuple(usage.file_prefixes)):
        return True
    return usage.tpl and not (_PROSE.fullmatch(name) or _FOR_TOOLS.fullmatch(name))


def _optional_kinds(
    named: list[tuple[str, Package, bool]], questions: frozenset[str], crd_files: CrdFiles
) -> set[str]:
    """Returns the kinds of subcharts with a condition or tag, as far as the templates ask for them."""
    if not any(question == ANY_API or "." in question.partition("/")[0] for question in questions):
        return set()  # A custom group has a dot, and CRDs are slow to parse.
    kinds: set[str] = set()
    for package in {id(package): package for _, package, always in named if not always}.values():
        with contextlib.suppress(InputError):  # The subchart may be turned off.
            kinds |= _kinds_of(package, crd_files)
    return {kind for kind in kinds if not questions.isdisjoint((ANY_API, kind, kind.rpartition("/")[0]))}


def _kinds_of(package: Package, crd_files: CrdFiles) -> set[str]:
    return defined_kinds(
        document
        for name, data in package.files.items()
        if name.startswith("crds/") and name.lower().endswith((".yaml", ".yml", ".json"))
        for document in crd_files.read(data, posixpath.join(package.path, name))
    )


def defined_kinds(crds: Iterable[Document]) -> set[str]:
    """Returns each `group/version/Kind` that the CRDs serve."""
    kinds = set()
    for document in crds:
        spec = dig(document.value, "spec")
        group, kind, versions = dig(spec, "group"), dig(spec, "names", "kind"), dig(spec, "versions")
        if isinstance(versions, list):
            kinds |= {f"{group}/{dig(each, 'name')}/{kind}" for each in versions if dig(each, "served")}
    return kinds


def _refers_outside(schema: bytes, path: str) -> bool:
    outside = False

    def inspect(pairs: list[tuple[str, object]]) -> None:
        nonlocal outside
        for key, value in pairs:
            if isinstance(value, str):
                outside |= key in _REFERENCES and not value.startswith("#")
                outside |= key == "$schema" and not _DRAFTS.fullmatch(value)

    try:
        json.loads(schema.decode(errors="replace").strip() or "{}", object_pairs_hook=inspect)
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", None)
        raise InputError(path, line, "this is not valid JSON", remedy="correct it") from None
    return outside
