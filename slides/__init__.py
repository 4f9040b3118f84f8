"""The workshop's decks. `make slides` builds them."""
