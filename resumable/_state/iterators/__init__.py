"""Live iterators as data: generators, and those that Python implements in C."""
