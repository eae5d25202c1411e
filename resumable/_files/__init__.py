"""The journal of what a program does to files, and the way back. It needs no NumPy: the drill loads it first."""
