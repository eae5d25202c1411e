"""Looking at the program's frames, code and values through the interpreter's insides."""
