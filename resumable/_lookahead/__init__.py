"""Works out from bytecode, without running it, what the code between here and the next inner loop will read."""
