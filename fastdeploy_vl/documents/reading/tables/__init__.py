"""Takes a table's printed lines, and gives its cells.

The words' places and the rules decide. The model's reading only helps where they leave a choice.
Start at `grid.py`.
"""
