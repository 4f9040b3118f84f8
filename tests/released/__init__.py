"""What each release promised. A release has a folder, named by its commit, that never changes.

Files that users stored with any release must open. Names, flags and the learner's copy of the
course are promised from 89967b1 on, so the folder of bf854f1 holds only recordings and saved runs.
"""

from pathlib import Path

HERE = Path(__file__).parent


def releases_with(name):
    return sorted(path.parent for path in HERE.glob(f"*/{name}"))
