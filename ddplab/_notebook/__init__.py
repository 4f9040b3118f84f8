"""The `%%ranks` cell magic, and the code that runs a notebook's cell on a rank.

Start with `magic.py`. It and `variables.py` run in the notebook's kernel. The other modules are
also imported by the ranks.
"""
