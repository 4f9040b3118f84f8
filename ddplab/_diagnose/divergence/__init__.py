"""Finds the line at which the ranks took different paths, from the lines that each rank ran.

`paths` turns one rank's recorded lines into visits to statements, which can be compared between
ranks. `search` compares them, finds the branch or loop that is to blame, and quotes it.
"""
