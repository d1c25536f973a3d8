"""From a call of an adapter to the calls that it makes into its library.

`instrument` makes the adapter's code report to the `tape`, which notes events, with their arguments in
the words of `spelling`. `listing` prints the events that matter, and `session` runs a script's steps.
"""
