"""Loops: their nesting, their save points and the way back into them."""
