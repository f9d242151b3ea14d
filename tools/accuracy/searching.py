"""Finds a phrase in a text, with some misread characters allowed."""


def match_starts(phrase: str, text: str, max_edits: int) -> list[int]:
    """Lists, in order, the offsets at which the phrase begins, within a Levenshtein distance."""
    if not max_edits:
        return [start for start in range(len(text)) if text.startswith(phrase, start)]

    # This is Sellers' algorithm. It finds the ends of matches, so both strings are read backwards.
    starts = []
    distances = list(range(len(phrase) + 1))
    for start in reversed(range(len(text))):
        distances = _next_distances(distances, phrase[::-1], text[start])
        if distances[-1] <= max_edits:
            starts.append(start)
    return starts[::-1]


def _next_distances(previous: list[int], phrase: str, character: str) -> list[int]:
    """Gives each prefix of the phrase its fewest edits, once the text has one more character."""
    distances = [0]
    for index, wanted in enumerate(phrase):
        substitution = previous[index] + (wanted != character)
        insertion = previous[index + 1] + 1
        deletion = distances[index] + 1
        distances.append(min(substitution, insertion, deletion))
    return distances
