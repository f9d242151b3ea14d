"""Takes `PageResult`s and a JSON Schema, and gives a `Record` of values with their evidence and flags.

A value is flagged unless something in the document confirms it. Start at `extraction.py`.

    phrasing, text                      the pages as phrases that know their neighbours
    vocabulary, meaning, conventions    what labels mean, what the fields mean, and how values are written
    survey: labels, slots, tables       what the document shows by itself
    gathering: sums, amounts, parties   its candidates for a field
    questions, locating                 the model's answers, found in the text
    ranking, absence, choices           one value and its flag
    list_fields, lists, columns         a list's items

These terms are used throughout. A concept is a meaning that vocabulary.yaml knows, such as `due_date`. A
label is printed words that name a value, and its rank says how surely they mean a concept. A mention is a
value at one place in the text. A candidate is a mention with its evidence for being a field's value, and an
answer is what the model gave for the field. A key is a text reduced to its letters and digits, for comparing.
A party is the vendor or the customer.
"""
