"""The matplotlib figures of lessons, sweeps and comparisons. canvas.py has their drawing tools."""
