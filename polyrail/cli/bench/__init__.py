"""`polyrail bench`: `measure` makes the figures, and the other modules present them."""
