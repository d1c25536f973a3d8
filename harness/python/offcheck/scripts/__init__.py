"""Plain scripts: each shows one finding with torch and the library alone.

A script is evidence of its own. It uses ordinary modules and random weights, makes the library calls
that the adapter makes, and checks one clause against a copy of the model that was never offloaded.

`brief` is what the command sends. `write` turns it into text, with `tree` and `classes` for the model,
`steps` and `libraries` for the calls, and `checks` for the verdict. `run` tries the result.
"""
