"""Where the ranks went different ways, from the lines that each of them ran.

`statements` reads the source, and `paths` turns a rank's lines into visits that can be compared
with another rank's. `search` finds the visit that decided, and `excerpt` quotes it.
"""
