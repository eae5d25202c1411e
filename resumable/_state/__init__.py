"""What a program holds: finding it, copying it and putting it back."""
