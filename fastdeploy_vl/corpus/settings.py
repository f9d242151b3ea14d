"""Describes a worker's model and options, as far as they change what is written."""

from fastdeploy_vl.documents.backends.embedded import Embedded
from fastdeploy_vl.documents.backends.interface import Backend
from fastdeploy_vl.documents.backends.pool import Pool
from fastdeploy_vl.documents.backends.remote import Server
from fastdeploy_vl.documents.parsing import Parser
from fastdeploy_vl.documents.store.layout import Extra, key_of
from fastdeploy_vl.documents.writing_options import WritingPlan


def settings_of(parser: Parser, writing: WritingPlan) -> dict[str, object]:
    """Gives JSON values, by the words that an error uses for them. None holds an address or a secret."""
    plan = parser.plan
    asker = parser.model.asker()
    fields_model = parser.fields_model
    return {
        "model": _identity_of(asker.backend),
        "family, task, prompt or image option": key_of(repr(asker.recipe)),
        "--read": plan.auto,
        "--check": plan.check,
        "--pages": [f"{each.first}-{each.last}" for each in plan.ranges],
        "--dpi": plan.dpi,
        "--max-tokens": plan.max_tokens,
        "--headers-footers": plan.margins,
        "--schema": key_of(writing.schema.root) if writing.schema else None,
        "--fields-model": _identity_of(fields_model.asker.backend) if fields_model else None,
        "--chunks": Extra.CHUNKS in writing.extras,
        "--tables": Extra.TABLES in writing.extras,
        "--draw": Extra.DRAWINGS in writing.extras,
        "--page-markers": writing.page_markers,
    }


def _identity_of(backend: Backend) -> str:
    """A server's address does not count, since each shard may have a server of its own."""
    if isinstance(backend, Embedded):
        return key_of(backend.identity)
    assert isinstance(backend, Server | Pool)
    servers = backend.servers if isinstance(backend, Pool) else [backend]
    server = max(servers, key=lambda server: server.listing.evidence)
    return key_of(server.model, server.listing.weights())
