"""Says which saved results a run may reuse: those of the same model and the same options of reading."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.backends.embedded import Embedded
from fastdeploy_vl.documents.backends.pool import Pool
from fastdeploy_vl.documents.backends.remote import Server
from fastdeploy_vl.documents.options import ReadingPlan
from fastdeploy_vl.documents.store.layout import STATE, key_of, read_object, write_object


@dataclass(frozen=True)
class ReadingKeys:
    """Digests of a model with its options. One model may have several, as servers name it in several ways."""

    accepted: Sequence[str]

    @property
    def current(self) -> str:
        """Gives the key under which this run saves."""
        return self.accepted[0]


def reading_keys(
    root: Path, plan: ReadingPlan, asker: Asker, former_identities: Sequence[object]
) -> ReadingKeys:
    """Gives this run's keys, and notes in the output folder which servers it takes to have one model."""
    backend = asker.backend
    if isinstance(backend, Embedded):
        identities = [backend.identity]
    else:
        assert isinstance(backend, Server | Pool)
        servers = backend.servers if isinstance(backend, Pool) else [backend]
        identities = _pool_identities(root, servers, former_identities)

    options = (repr(asker.recipe), plan.dpi, plan.max_tokens, plan.check)
    return ReadingKeys([key_of(identity, *options) for identity in identities])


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
