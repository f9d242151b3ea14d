"""A document's fields, by the user's JSON Schema."""
