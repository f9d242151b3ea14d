"""Takes a finished draft, compares it with its page in both directions, and gives the `PageResult`.

It changes no text, and relies on nothing that merging has worked out. Start at `report.py`.
"""
