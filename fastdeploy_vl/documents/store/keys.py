"""Says which saved results a run may reuse: those of the same model and the same options of reading."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.backends.embedded import Embedded
from fastdeploy_vl.documents.backends.pool import Pool
from fastdeploy_vl.documents.backends.remote import Server
from fastdeploy_vl.documents.options import ReadingPlan
from fastdeploy_vl.documents.records import PageResult, Reader
from fastdeploy_vl.documents.store.layout import STATE, key_of, read_object, write_object


class ReadingKeys:
    """Digests of how a page was read. Only those of the model's pages need the model to be opened."""

    def __init__(self, plan: ReadingPlan, find_model_keys: Callable[[], Sequence[str]]) -> None:
        self._auto = plan.auto
        self._pdf_key = key_of(Reader.PDF.value, plan.dpi)
        self._find_model_keys = find_model_keys
        self._finding = threading.Lock()
        self._model_keys: Sequence[str] = ()

    @property
    def of_model(self) -> Sequence[str]:
        """Gives the keys of this model's whole pages, the current one first. A pool has several."""
        with self._finding:
            self._model_keys = self._model_keys or self._find_model_keys()
        return self._model_keys

    @property
    def with_model(self) -> list[str]:
        """Gives the keys of all pages that this run accepts, and that the model had a part in."""
        partial_keys = [_partial_key(key) for key in self.of_model] if self._auto else []
        return [*self.of_model, *partial_keys]

    def accepts(self, key: str | None) -> bool:
        """Tells whether reading a page with this run's model and options would gain nothing."""
        if key == self._pdf_key:
            return self._auto
        return key is not None and key in self.with_model

    def key_for(self, result: PageResult) -> str:
        """Gives the key under which this run saves a page."""
        if not self._auto or result.read_by is Reader.MODEL:
            return self.of_model[0]
        return _partial_key(self.of_model[0]) if result.read_by is Reader.BOTH else self._pdf_key


def model_keys(root: Path, plan: ReadingPlan, asker: Asker, former_identities: Sequence[object]) -> list[str]:
    """Gives the model's keys, and notes in the output folder which servers it takes to have one model."""
    backend = asker.backend
    if isinstance(backend, Embedded):
        identities = [backend.identity]
    else:
        assert isinstance(backend, Server | Pool)
        servers = backend.servers if isinstance(backend, Pool) else [backend]
        identities = _pool_identities(root, servers, former_identities)

    options = (repr(asker.recipe), plan.dpi, plan.max_tokens, plan.check)
    return [key_of(identity, *options) for identity in identities]


def _partial_key(model_key: str) -> str:
    return key_of(Reader.BOTH.value, model_key)


def is_noted(root: Path, identity: object) -> bool:
    """Tells whether some server's model is known to have had this identity."""
    return any(identity in aliases for aliases in read_object(_notes_path(root)).values())


def _pool_identities(root: Path, servers: Sequence[Server], former: Sequence[object]) -> list[object]:
    """Lists every identity that these servers' model has had, and notes the list for each of them.

    So leaving a server out reads nothing again. Only the notes of the servers that tell most about their
    weights are believed. Otherwise a server that tells nothing would hide that the others have new weights.
    """
    notes = read_object(_notes_path(root))
    best_evidence = max(server.listing.evidence for server in servers)
    leaders = [server.identity for server in servers if server.listing.evidence == best_evidence]

    identities = [*leaders, *(server.identity for server in servers), *former]
    for leader in leaders:
        identities += notes.get(key_of(leader), [])
    identities = _distinct(identities)

    if len(identities) > 1:
        updated = dict(notes)
        for server in servers:
            key = key_of(server.identity)
            updated[key] = _distinct([*notes.get(key, []), *identities])
        if updated != notes:
            write_object(_notes_path(root), updated)
    return identities


def _distinct(identities: Sequence[object]) -> list[object]:
    return list({key_of(identity): identity for identity in identities}.values())


def _notes_path(root: Path) -> Path:
    return root / STATE / ".models.json"
