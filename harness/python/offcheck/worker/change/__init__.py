"""What differs from a baseline in the library, and which of it a case runs."""
