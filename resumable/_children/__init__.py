"""What a signal to the whole job has done to the processes that the program started."""
