"""Prepares a kustomization, and builds it."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from reconciler.api.errors import InputError
from reconciler.api.tree import Tree
from reconciler.api.yaml_reader import Document, read_documents
from reconciler.api.yaml_writer import write_documents
from reconciler.render.job import Access, Rendered
from reconciler.render.kustomize.messages import explain
from reconciler.render.kustomize.remote import Fetched, Remote, Remotes
from reconciler.render.kustomize.stage import Input, Stage, Unfetched
from reconciler.render.objects import read_objects
from reconciler.render.reads import Reads
from reconciler.render.scratch import Scratch
from reconciler.render.sops import Keys
from reconciler.runtime import programs

_MOST_REMOTES = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class Kustomization:
    """It keeps no files: staging them again costs far less than kustomize, and memory matters more."""

    directory: str
    digest: str
    encrypted: bool
    fetched: Mapping[Remote, Fetched] = field(repr=False)

    @property
    def floating(self) -> bool:
        return not all(remote.pinned for remote in self.fetched)


async def prepare(
    reads: Reads, directory: str, remotes: Remotes, access: Access, *, after_helm: bool
) -> Kustomization:
    fetched: dict[Remote, Fetched] = {}

    def attempt() -> Kustomization:
        stage = Stage(reads, directory, fetched, helm=after_helm)
        encrypted = [file.origin for file in stage.inputs.values() if file.encrypted]
        if encrypted:
            Keys(access).require(encrypted[0])
        return Kustomization(
            directory=directory, digest=stage.digest, encrypted=bool(encrypted), fetched=fetched
        )

    while len(fetched) <= _MOST_REMOTES:
        try:
            return await asyncio.to_thread(attempt)
        except Unfetched as missing:
            wanted = missing.wanted
        fetched[wanted] = await remotes.fetch(wanted, access, reads.tree)
    problem = f"the kustomization has more than {_MOST_REMOTES} remote references"
    raise InputError(directory or ".", None, problem, remedy="commit some of them")


async def build(
    tree: Tree, kustomization: Kustomization, helm: Rendered | None, scratch: Scratch, keys: Keys
) -> Rendered:
    reads = Reads(tree, "")
    stage = await asyncio.to_thread(
        Stage, reads, kustomization.directory, kustomization.fetched, helm=helm is not None
    )
    private = {
        name: replace(file, data=await keys.decrypt(file.data, file.origin))
        for name, file in stage.inputs.items()
        if file.encrypted
    }
    await asyncio.to_thread(_check_inputs, (stage.inputs | private).values())
    if helm:  # Its values may have come from a Secret.
        text = await asyncio.to_thread(write_documents, [document.value for document in helm.objects])
        private[stage.helm_output] = Input("Helm's output", text.encode(), "resource", encrypted=True)
    files = {name: file.data for name, file in stage.inputs.items() if name not in private}
    async with scratch.folder(files, secret={name: file.data for name, file in private.items()}) as folder:
        # Without PATH it can start neither git nor helm.
        done = await programs.run("kustomize", ["build", f"./{stage.top}"], cwd=folder, env={"PATH": ""})
    if done.status:
        raise await asyncio.to_thread(explain, done.stderr, stage, stage.inputs | private, folder)
    objects = await asyncio.to_thread(_read_output, done.stdout, stage.origin)
    before = helm or Rendered(objects=())
    return replace(before, objects=objects, sensitive=before.sensitive or kustomization.encrypted)


def _check_inputs(inputs: Iterable[Input]) -> None:
    """kustomize has no limits of its own, and drops some manifests that lack their `---` without a word."""
    for file in inputs:
        if file.role not in ("resource", "patch", "yaml"):
            continue
        documents = read_documents(file.data, file.origin)
        if len(documents) > 1 + file.data.count(b"\n---"):  # As in a stream of JSON objects.
            problem = "kustomize would read only the first of this file's documents"
            remedy = "put a line with '---' between them, and end lines with LF or CRLF"
            raise documents[1].error((), problem, remedy=remedy)


def _read_output(stdout: bytes, origin: str) -> list[Document]:
    """A line of the output is no line of any file, so none is given."""
    try:
        return [Document(document.value, origin, 0) for document in read_objects(stdout, origin)]
    except InputError as error:
        problem = str(error).partition(": ")[2].partition("; ")[0]
        raise InputError(origin, None, f"in kustomize's output, {problem}", remedy="correct it") from None
