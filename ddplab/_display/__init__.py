"""Draws data as text, HTML and matplotlib figures. Nothing here starts or reads a process."""
