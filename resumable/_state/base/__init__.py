"""What all the other parts of the state build on: places, nodes, scopes and the sizes that matter."""
