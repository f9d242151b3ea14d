"""Takes a table's printed lines, and gives its cells.

The words' places and the rules decide. The model's reading only helps where they leave a choice.
Start at `grid.py`.

A rule is a drawn line, either level (horizontal) or upright (vertical). A cut is the x at which two columns
part, or the y at which two rows do. A slot is one (row, column) position of the grid, and a cell may span
several. A phrase is one cell's text on one line. Hints are what the model's reading says about the cells.
"""
