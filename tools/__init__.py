"""Scripts that maintain the book. They are not part of the library."""
