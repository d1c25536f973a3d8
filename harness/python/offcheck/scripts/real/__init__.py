"""The script of a finding in a real or generated model.

`write` takes the case's steps through the `recorder`, on the model and inputs of `building`, and ends with
one of the `checks`. `tidy` then removes what a person would not have written.
"""
