"""Plain scripts: each shows one finding with torch and the library alone. See docs/findings.md.

`brief` is what the command sends. `write` turns it into text, with `tree` and `classes` for the model,
`steps` for what is done to it and `checks` for the verdict. `recording` replaces each call of the
adapter with the calls that it makes, and `definitions` adds what the text names.
`real` does all that for a real model. `offer` puts a `header` on the result, and tries it.
"""
