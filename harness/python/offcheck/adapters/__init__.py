"""The built-in adapters. Subclass one to add operations to its library.

Each package here is the backend of that name, with `-` for `_`. The other modules are shared helpers.
"""
