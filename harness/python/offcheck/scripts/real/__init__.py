"""The script of a finding in a real or generated model.

`write` takes the case's steps through the `recorder`, on the model and inputs of `building`, and ends with
the one of the `checks` that `judging` picks. `drafts` puts the text together, and has `tidy` remove what a
person would not have written. If that is long, `choosing` makes it shorter with `shorten` and the `cuts`
that pass a `trial`.
"""
