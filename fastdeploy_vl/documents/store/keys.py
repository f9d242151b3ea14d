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


def reading_keys(root: Path, plan: ReadingPlan, asker: Asker) -> ReadingKeys:
    backend = asker.backend
    if isinstance(backend, Embedded):
        identities = [backend.identity]
    elif isinstance(backend, Server):
        identities = _identities_of([backend], root)
    else:
        assert isinstance(backend, Pool)
        identities = _identities_of(backend.servers, root)
    keys = (reading_key(identity, plan, asker) for identity in identities)
    return ReadingKeys(list(dict.fromkeys(keys)))


def reading_key(identity: object, plan: ReadingPlan, asker: Asker) -> str:
    return key_of(identity, repr(asker.recipe), plan.dpi, plan.max_tokens, plan.check)


def _identities_of(servers: Sequence[Server], root: Path) -> list[object]:
    """Lists the identities that these servers' model has had, so that leaving one out reads nothing again.

    A server that tells less about its weights than the others is noted as having theirs. Such notes count
    only when no better informed server is present, or it could not reveal that its weights have changed.
    """
    path = root / STATE / ".models.json"
    pooled_with = read_object(path)
    best_evidence = max(server.listing.evidence for server in servers)
    leaders = [server.identity for server in servers if server.listing.evidence == best_evidence]

    identities = [*leaders, *(server.identity for server in servers)]
    for identity in leaders:
        identities += pooled_with.get(key_of(identity), [])

    has_news = False
    for server in servers:
        for leader in leaders:
            if leader != server.identity and leader not in pooled_with.get(key_of(server.identity), []):
                pooled_with.setdefault(key_of(server.identity), []).append(leader)
                has_news = True
    if has_news:
        write_object(path, pooled_with)
    return identities
