"""Joins the launcher, the diagnosis and the display. The front doors stand on this."""
