"""What each release promised. A release has a folder, named by its commit, that never changes."""

from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
