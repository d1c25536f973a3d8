"""The built-in adapters. Subclass one to add operations to its library."""
