"""Takes `PageResult`s and a JSON Schema, and gives a `Record` of values with their evidence and flags.

A value is flagged unless something in the document confirms it. Start at `extraction.py`.

    phrasing, text                      the pages as phrases that know their neighbours
    vocabulary, meaning, conventions    what labels mean, what the fields mean, and how values are written
    survey: labels, slots, tables       what the document shows by itself
    gathering: sums, amounts, parties   its candidates for a field
    questions, locating                 the model's answers, found in the text
    ranking, absence, choices           one value and its flag
    list_fields, lists, columns         a list's items
"""
