"""The benchmarks behind `ferrule bench`, one family to a file."""
