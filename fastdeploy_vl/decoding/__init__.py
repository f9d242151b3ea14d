"""Takes a request's sampling parameters and its reply's tokens. Gives the allowed tokens and the text.

The embedded engine and the FastDeploy plugin both use it. Start at `rules.py`, which applies the grammar,
the bad words, the rule against repeats and the stop strings.
"""
